// Stands in front of the device's Python kernels. It observes a call (see replays.py), and replays that for later ones
// with the same key. Entering Python, describing the operands and making the results there take several times as long.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include "record.h"

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;

// Their headers would double the time of the build.
C10_IMPORT PyObject* THPStorage_Wrap(c10::Storage storage);
namespace at::autocast {
C10_IMPORT ScalarType get_autocast_dtype(DeviceType device_type);
}

namespace {

// For each operator: its keys, and how often a key is observed in vain.
constexpr size_t kMostKeys = 2048, kMostTries = 4;
const c10::Device kDevice(c10::kPrivateUse1, 0);

struct Locked {
  Locked() { checked(PyObject_CallNoArgs(device->acquire.ptr())); }
  ~Locked() { Py_XDECREF(PyObject_CallNoArgs(device->release.ptr())); }
};

bool has_the_turn() {
  py::object thread = py::getattr(device->turns, device->thread);
  return !thread.is_none() && PyLong_AsUnsignedLong(thread.ptr()) == PyThread_get_thread_ident();
}

// None for a tensor that isn't the device's.
py::object cell_of(const at::Tensor& x) {
  PyObject* storage = x.has_storage() ? x.storage().unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() : nullptr;
  py::object cell = storage && x.is_privateuseone() ? py::getattr(storage, device->cell, py::none()) : py::none();
  return device->cell_type.is(py::type::handle_of(cell)) ? cell : py::none();
}

bool is_parameter(const at::Tensor& x) {
  PyObject* object = x.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object && device->parameter_type.is(py::type::handle_of(object));
}

using Key = c10::SmallVector<int64_t, 64>;

void describe(const at::Tensor& x, Key& key) {
  key.append({'t', x.dim(), x.storage_offset(), int64_t(x.scalar_type()), int64_t(x.key_set().raw_repr())});
  key.append(x.sizes().begin(), x.sizes().end());
  key.append(x.strides().begin(), x.strides().end());
}

// The arguments of one call. Its key has all that a kernel may decide by, unless that reads an element.
class Call {
 public:
  Key key;
  c10::SmallVector<at::Tensor, 8> tensors;
  // For each tensor that has elements.
  Objects cells, layouts, values;

  Call(DispatchKeySet keys, bool is_layer) : is_layer_(is_layer) {
    bool casts = !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastPrivateUse1);
    int64_t cast_type = casts ? int64_t(at::autocast::get_autocast_dtype(c10::kPrivateUse1)) : -1;
    key.append({int64_t(keys.raw_repr()), int64_t(c10::get_default_dtype_as_scalartype()), cast_type});
  }

  // False if one is left to Python.
  bool add(c10::ArrayRef<IValue> arguments) {
    return std::all_of(arguments.begin(), arguments.end(), [this](const IValue& x) { return add_one(x); });
  }

  std::string_view bytes() const { return {reinterpret_cast<const char*>(key.data()), key.size_in_bytes()}; }

  // What a replay can't change.
  Key metadata() const {
    Key found;
    for (const at::Tensor& x : tensors) {
      describe(x, found);
      found.push_back(reinterpret_cast<int64_t>(x.storage().unsafeGetStorageImpl()));
    }
    return found;
  }

 private:
  bool add_one(const IValue& x) {
    if (x.isTensor()) return add_tensor(x.toTensor());
    if (x.isNone()) return add_number('n', 0);
    if (x.isInt()) return add_number('i', x.toInt());
    if (x.isBool()) return add_number('b', x.toBool());
    if (x.isDouble()) return add_number('f', c10::bit_cast<int64_t>(x.toDouble()));
    if (x.isDevice()) return add_number('d', std::hash<c10::Device>()(x.toDevice()));
    if (x.isList()) return add_number('l', x.toListRef().size()) && add(x.toListRef());
    if (!x.isString()) return false;
    add_number('s', x.toStringRef().size());
    key.append(x.toStringRef().begin(), x.toStringRef().end());
    return true;
  }

  bool add_number(char kind, int64_t bits) {
    key.append({kind, bits});
    return true;
  }

  bool add_tensor(const at::Tensor& x) {
    if (!x.defined()) return add_number('n', 0);
    if (x.unsafeGetTensorImpl()->is_wrapped_number()) return x.is_cpu() && add_wrapped(x);
    py::object cell = cell_of(x);
    if (cell.is_none()) return false;
    py::object value = device->value.of(cell), layout = device->layout.of(value);
    // A layer cuts the record for a parameter that is yet to be computed.
    if (is_layer_ && is_parameter(x) && device->data.of(value).is_none()) return false;
    describe(x, key);
    tensors.push_back(x);
    if (!x.numel()) return true;
    // Which operands share a cell, or a value.
    auto same_cell = std::find_if(cells.begin(), cells.end(), [&](py::handle other) { return other.is(cell); });
    auto same_value = std::find_if(values.begin(), values.end(), [&](py::handle other) { return other.is(value); });
    key.append({same_cell - cells.begin(), same_value - values.begin()});
    key.append({reinterpret_cast<int64_t>(layout.ptr()), is_parameter(x)});
    cells.push_back(std::move(cell));
    layouts.push_back(std::move(layout));
    values.push_back(std::move(value));
    return true;
  }

  bool add_wrapped(const at::Tensor& x) {
    if (x.scalar_type() == at::kDouble) return add_one(*x.const_data_ptr<double>());
    return x.scalar_type() == at::kLong && add_one(*x.const_data_ptr<int64_t>());
  }

  bool is_layer_;
};

// A tensor with a storage of its own.
class Fresh {
 public:
  explicit Fresh(const at::Tensor& x)
      : nbytes_(x.storage().nbytes()), dtype_(x.dtype()), sizes_(x.sizes()), strides_(x.strides()) {}

  static bool is(const at::Tensor& x) {
    bool is_plain = !cell_of(x).is_none() && !x.is_conj() && !x.is_neg() && !x.requires_grad();
    return is_plain && !x.storage_offset();
  }

  at::Tensor holding(py::handle value) const {
    c10::DataPtr address(reinterpret_cast<void*>(device->address), kDevice);
    device->address += (nbytes_ | 511) + 1;
    c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes_, std::move(address));
    py::object cell = allocated(device->cell_type);
    device->value.set(cell, value);
    py::setattr(checked(THPStorage_Wrap(storage)), device->cell, cell);
    DispatchKeySet keys(DispatchKey::PrivateUse1);
    auto x = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype_);
    x.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes_), c10::IntArrayRef(strides_));
    return x;
  }

 private:
  size_t nbytes_;
  caffe2::TypeMeta dtype_;
  c10::DimVector sizes_, strides_;
};

// Undefined, one of the call's tensors, or a fresh one.
using Result = std::variant<std::monostate, size_t, Fresh>;

struct Replay {
  std::string key;
  // The key has their addresses.
  Objects layouts;
  size_t tries = 0;
  // It gives the values of the cells that are written, and then those of the fresh results. Empty until it is known.
  std::optional<Recording> run = {};
  std::vector<size_t> writes = {};
  std::vector<Result> results = {};

  void operator()(const Call& call, c10::Stack& stack) const {
    Objects made = (*run)(call.values);
    auto value = made.begin();
    for (size_t at : writes) device->value.set(call.cells[at], *value++);
    for (const Result& result : results) {
      const Fresh* fresh = std::get_if<Fresh>(&result);
      const size_t* given = std::get_if<size_t>(&result);
      stack.emplace_back(fresh ? fresh->holding(*value++) : given ? call.tensors[*given] : at::Tensor());
    }
  }

  void learn(const Call& call, py::handle observation, c10::ArrayRef<IValue> returned) {
    py::list wanted;
    writes.clear();
    results.clear();
    for (size_t at = 0; at < call.cells.size(); ++at) {
      if (py::object value = device->value.of(call.cells[at]); !value.is(call.values[at])) {
        writes.push_back(at);
        wanted.append(value);
      }
    }
    std::vector<at::Tensor> others(call.tensors.begin(), call.tensors.end());
    for (const IValue& each : returned) {
      if (!each.isTensor()) return;
      const at::Tensor& x = each.toTensor();
      auto same = std::find_if(call.tensors.begin(), call.tensors.end(), [&](auto& y) { return y.is_same(x); });
      auto is_alias = [&](const at::Tensor& y) { return y.is_alias_of(x); };
      if (!x.defined()) {
        results.emplace_back();
      } else if (same != call.tensors.end()) {
        results.emplace_back(size_t(same - call.tensors.begin()));
      } else if (Fresh::is(x) && std::none_of(others.begin(), others.end(), is_alias)) {
        results.emplace_back(Fresh(x));
        wanted.append(device->value.of(cell_of(x)));
        others.push_back(x);
      } else {
        return;
      }
    }
    if (py::object found = observation.attr("replay")(wanted); !found.is_none()) run.emplace(found);
  }
};

using Table = std::unordered_map<std::string_view, std::shared_ptr<Replay>>;

enum class Role {
  kOperator,
  // One that layers.py keeps whole. It comes before autograd, and PyTorch spells it out where that has work to do.
  kLayer,
  kLayerWithGradient,
};

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(c10::SafeKernelFunction python, Role role) : python_(std::move(python)), role_(role) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, c10::Stack* stack) {
    bool is_tracked = role_ != Role::kOperator && tracks(torch::jit::last(*stack, op.schema().arguments().size()));
    if (is_tracked && role_ == Role::kLayer && is_last(keys)) {
      return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
    }
    py::gil_scoped_acquire gil;
    bool may_replay = !is_tracked && is_last(keys) && has_the_turn();
    if (!may_replay || !handled(op, keys, *stack)) python_.callBoxed(op, keys, stack);
  }

 private:
  // No tracer, transform or lazy sign comes after autograd.
  static bool is_last(DispatchKeySet keys) {
    DispatchKeySet later(DispatchKeySet::FULL_AFTER, DispatchKey::ADInplaceOrView);
    return (keys & later).highestPriorityTypeId() == DispatchKey::PrivateUse1;
  }

  static bool tracks(c10::ArrayRef<IValue> arguments) {
    return std::any_of(arguments.begin(), arguments.end(), [](const IValue& each) {
      if (!each.isTensor() || !each.toTensor().defined()) return each.isList() && tracks(each.toListRef());
      const at::Tensor& x = each.toTensor();
      return (c10::GradMode::is_enabled() && x.requires_grad()) || x._fw_grad(0).defined();
    });
  }

  bool handled(const c10::OperatorHandle& op, DispatchKeySet keys, c10::Stack& stack) {
    Locked locked;
    size_t count = op.schema().arguments().size(), first = stack.size() - count;
    Call call(keys, role_ != Role::kOperator);
    if (!call.add(torch::jit::last(stack, count))) return false;
    std::shared_ptr<Replay> replay = replay_for(call);  // A call inside this one may clear the table.
    if (replay->run) {
      stack.resize(first);
      (*replay)(call, stack);
      return true;
    }
    if (replay->tries++ >= kMostTries) return false;
    Key before = call.metadata();
    py::object observation = device->observation_type(listed(call.values));
    python_.callBoxed(op, keys, &stack);
    bool is_known = bool(replay->run);  // From a call inside this one.
    if (!is_known && call.metadata() == before) replay->learn(call, observation, c10::ArrayRef(stack).slice(first));
    return true;
  }

  std::shared_ptr<Replay> replay_for(const Call& call) {
    if (auto found = replays_.find(call.bytes()); found != replays_.end()) return found->second;
    if (replays_.size() > kMostKeys) replays_.clear();
    auto replay = std::make_shared<Replay>(Replay{std::string(call.bytes()), call.layouts});
    return replays_[replay->key] = replay;
  }

  c10::SafeKernelFunction python_;
  Role role_;
  // Never freed, like the device.
  Table& replays_ = *new Table;
};

}  // namespace
