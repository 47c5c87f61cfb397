// `Replay.__call__` of replays.py. An entry that needs no decision goes straight into the record's own lists, as
// `Record.add` would put it there. Any other is handed to that.

#pragma once

#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <structmember.h>

namespace py = pybind11;

namespace {

using Objects = c10::SmallVector<py::object, 8>;

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object name(const char* text) { return checked(PyUnicode_InternFromString(text)); }

py::object allocated(py::handle type) {
  return checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
}

py::list listed(const Objects& objects) {
  py::list list;
  for (const py::object& each : objects) list.append(each);
  return list;
}

// One of a class's `__slots__`, which every instance has set.
class Field {
 public:
  Field(py::handle type, const char* name)
      : offset_(reinterpret_cast<PyMemberDescrObject*>(type.attr(name).ptr())->d_member->offset) {}

  py::object of(py::handle instance) const { return py::reinterpret_borrow<py::object>(place(instance)); }
  void set(py::handle instance, py::handle x) const { Py_XDECREF(std::exchange(place(instance), x.inc_ref().ptr())); }

 private:
  PyObject*& place(py::handle instance) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(instance.ptr()) + offset_);
  }

  Py_ssize_t offset_;
};

// What it uses of the Python side. This is never freed, since kernels outlast the interpreter.
struct Device {
  py::object observation_type, cell_type, value_type, parameter_type, record, counts, turns, acquire, release;
  Field value{cell_type, "value"};
  Field layout{value_type, "layout"}, data{value_type, "data"}, slot{value_type, "slot"};
  Field error{value_type, "error"}, role{value_type, "role"};
  py::object no_role = name(""), cell = name("cell"), thread = name("thread"), uploaded = name("bytes_to_device");
  py::object add = name("add"), entries = name("entries"), made = name("_made"), given = name("given");
  py::object limit = name("_limit"), upload_limit = name("_upload_limit"), follows = name("follows_compiled");
  py::object products = name("_products"), uses = name("uses"), operands = name("operands"), calm = name("calm");
  // Made up, as in storage.py, and far from those.
  uint64_t address = uint64_t{1} << 62;
}* device;

py::object new_value(py::handle layout) {
  py::object value = allocated(device->value_type);
  for (const Field* field : {&device->data, &device->slot, &device->error}) field->set(value, Py_None);
  device->layout.set(value, layout);
  device->role.set(value, device->no_role);
  return value;
}

py::list list_of(py::handle owner, py::handle name) { return py::getattr(owner, name); }
int64_t number_of(py::handle owner, py::handle name) { return PyLong_AsLongLong(py::getattr(owner, name).ptr()); }

class Entry {
 public:
  explicit Entry(py::handle entry)
      : recipe_(entry.attr("recipe")),
        reads_(entry.attr("reads").cast<std::vector<size_t>>()),
        drops_(entry.attr("drops").cast<std::vector<size_t>>()),
        makes_(entry.attr("makes").cast<std::vector<py::object>>()),
        weights_(recipe_.attr("weights").cast<std::optional<size_t>>()),
        is_plain_(!recipe_.attr("checks").cast<bool>()) {
    for (const py::object& layout : makes_) is_plain_ &= layout.attr("nbytes").cast<int64_t>() > 0;
  }

  // Its results join the values.
  void operator()(Objects& values) const {
    Objects reads, results;
    for (size_t number : reads_) reads.push_back(values[number]);
    for (const py::object& layout : makes_) results.push_back(new_value(layout));
    if (needs_no_decision(reads)) {
      append(reads, results);
    } else {
      device->record.attr(device->add)(recipe_, listed(reads), listed(results));
    }
    values.append(results);
    for (size_t number : drops_) values[number] = py::none();
  }

 private:
  bool needs_no_decision(const Objects& reads) const {
    py::handle record = device->record;
    if (!is_plain_ || int64_t(list_of(record, device->entries).size()) >= number_of(record, device->limit)) return false;
    if (number_of(device->counts, device->uploaded) > number_of(record, device->upload_limit)) return false;
    for (const py::object& value : reads) {
      bool is_ready = !device->data.of(value).is_none() && device->error.of(value).is_none();
      if (!is_ready && device->slot.of(value).is_none()) return false;
    }
    if (!weights_) return true;
    py::object weights = reads[*weights_], products = py::getattr(record, device->products);
    bool is_new = device->slot.of(weights).is_none() && device->role.of(weights).is(device->no_role);
    return is_new && int64_t(list_of(products, device->operands).size()) < number_of(products, device->calm);
  }

  void append(const Objects& reads, const Objects& results) const {
    py::handle record = device->record;
    py::list entries = list_of(record, device->entries), made = list_of(record, device->made);
    py::tuple entry(1 + reads.size() + results.size());
    size_t at = 0;
    entry[at++] = recipe_;
    for (const py::object& value : reads) {
      if (device->slot.of(value).is_none()) {
        py::list given = list_of(record, device->given);
        given.append(value);
        device->slot.set(value, py::int_(-int64_t(given.size())));
      }
      entry[at++] = device->slot.of(value);
    }
    for (const py::object& value : results) {
      device->slot.set(value, py::int_(made.size()));
      made.append(checked(PyWeakref_NewRef(value.ptr(), nullptr)));
      entry[at++] = device->slot.of(value);
    }
    entries.append(entry);
    if (weights_) add_product(entries.size() - 1, reads);
  }

  void add_product(size_t at, const Objects& reads) const {
    py::object products = py::getattr(device->record, device->products);
    list_of(products, device->uses).append(py::make_tuple(at, recipe_, reads[*weights_]));
    if (*weights_) {
      list_of(products, device->operands).append(py::make_tuple(at, recipe_, device->slot.of(reads[*weights_ - 1])));
    }
    py::setattr(device->record, device->follows, Py_False);
  }

  py::object recipe_;
  std::vector<size_t> reads_, drops_;
  std::vector<py::object> makes_;
  std::optional<size_t> weights_;
  // It has no checks, and no empty result.
  bool is_plain_;
};

class Recording {
 public:
  explicit Recording(py::handle replay)
      : blanks_(replay.attr("blanks").cast<std::vector<py::object>>()),
        picked_(replay.attr("picked").cast<std::vector<size_t>>()) {
    for (py::handle entry : replay.attr("entries")) entries_.emplace_back(entry);
  }

  Objects operator()(Objects values) const {
    for (const py::object& layout : blanks_) values.push_back(new_value(layout));
    for (const Entry& entry : entries_) entry(values);
    Objects picked;
    for (size_t number : picked_) picked.push_back(values[number]);
    return picked;
  }

 private:
  std::vector<Entry> entries_;
  std::vector<py::object> blanks_;
  std::vector<size_t> picked_;
};

}  // namespace
