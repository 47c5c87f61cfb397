// The device's optional extension: replays, and native forms of the Python that runs for every operator.

#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include "replays.h"

namespace {

// What PyTorch's guard in Python does. A backward pass asks that for its type a dozen times for each operator.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getNewStream(c10::Device, int) const override { return getStream(kDevice); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// As in autocast.py, for an operator that takes neither a type nor a list of tensors.
class Autocast final : public c10::OperatorKernel {
 public:
  explicit Autocast(bool lowers) : lowers_(lowers) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, c10::Stack* stack) {
    at::ScalarType dtype = lowers_ ? at::autocast::get_autocast_dtype(c10::kPrivateUse1) : at::kFloat;
    c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::AutocastPrivateUse1);
    for (auto each = stack->end() - op.schema().arguments().size(); each != stack->end(); ++each) {
      if (each->isTensor() && is_cast(each->toTensor())) *each = each->toTensor().to(dtype);
    }
    op.callBoxed(stack);
  }

 private:
  static bool is_cast(const at::Tensor& x) {
    return x.defined() && x.is_privateuseone() && x.is_floating_point() && x.scalar_type() != at::kDouble;
  }

  bool lowers_;
};

// For a name such as "aten::add.Tensor".
c10::OperatorHandle operator_named(const std::string& name) {
  size_t dot = name.find('.');
  std::string base = name.substr(0, dot), overload = dot == name.npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), overload.c_str());
}

void replace(const std::string& name, DispatchKey key, torch::CppFunction kernel) {
  // PyTorch warns when one kernel takes the place of another.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  // A kernel lasts as long as its library.
  auto* library = new torch::Library(torch::Library::IMPL, name.substr(0, name.find(':')), key, __FILE__, __LINE__);
  library->impl(name.c_str(), std::move(kernel));
}

// As in storage.py.
py::list values_of(py::iterable tensors) {
  py::list values;
  for (py::handle x : tensors) {
    py::object cell = THPVariable_Check(x.ptr()) ? cell_of(THPVariable_Unpack(x.ptr())) : py::none();
    if (cell.is_none()) throw py::type_error("A tensor of the device was expected");
    values.append(device->value.of(cell));
  }
  return values;
}

void start(py::object observation_type, py::object cell_type, py::object value_type, py::object parameter_type,
           py::object record, py::object counts, py::object turns, py::object lock) {
  device = new Device{observation_type, cell_type, value_type,           parameter_type,      record,
                      counts,           turns,     lock.attr("acquire"), lock.attr("release")};
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, new Guard);
  DispatchKey key = DispatchKey::PrivateUse1;
  replace("aten::as_strided", key, torch::CppFunction(TORCH_FN(at::native::as_strided_tensorimpl)));
  replace("aten::view", key, torch::CppFunction(TORCH_FN(at::native::view)));
  replace("aten::_reshape_alias", key, torch::CppFunction(TORCH_FN(at::native::_reshape_alias)));
}

void stand_before(const std::string& name, DispatchKey key, Role role) {
  auto kernel = std::make_unique<Kernel>(operator_named(name).getComputedKernelForDispatchKey(key), role);
  replace(name, key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

// One that draws random numbers is never the same twice.
void replay_operator(const std::string& name) {
  if (operator_named(name).hasTag(at::Tag::nondeterministic_seeded)) return;
  stand_before(name, DispatchKey::PrivateUse1, Role::kOperator);
}

void replay_layer(const std::string& name, bool has_gradient) {
  for (DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    stand_before(name, key, has_gradient ? Role::kLayerWithGradient : Role::kLayer);
  }
}

void autocast(const std::string& name, bool lowers) {
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Autocast>(lowers));
  replace(name, DispatchKey::AutocastPrivateUse1, std::move(kernel));
}

}  // namespace

PYBIND11_MODULE(_tileweld_extension, module) {
  module.def("start", start);
  module.def("values_of", values_of);
  module.def("replay_operator", replay_operator);
  module.def("replay_layer", replay_layer);
  module.def("autocast", autocast);
}
