// Handlers that this machine's XLA calls, and that pass each call on to a runner.

#include <array>
#include <mutex>

#include "wire.h"

namespace {

struct Target {
  std::string symbol;
  Wire* wire;
};

std::vector<Target> targets;
std::mutex one_call;

void put_buffers(Wire& wire, void** buffers, int64_t count) {
  wire.put(count);
  for (int64_t i = 0; i < count; i++) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(buffers[i]);
    wire.put(buffer.dtype);
    wire.put(reinterpret_cast<int64_t>(buffer.data));  // A result that is updated in place has its argument's address.
    wire.put_text(buffer.dims, buffer.rank * sizeof(int64_t));
    wire.put_bytes(buffer.data, bytes_of(buffer));
  }
}

void put_attributes(Wire& wire, const XLA_FFI_Attrs& attrs) {
  wire.put(attrs.size);
  for (int64_t i = 0; i < attrs.size; i++) {
    wire.put_text(attrs.names[i]->ptr, attrs.names[i]->len);
    wire.put(attrs.types[i]);
    XLA_FFI_Array values;
    if (attrs.types[i] == XLA_FFI_AttrType_ARRAY) {
      values = *static_cast<XLA_FFI_Array*>(attrs.attrs[i]);
    } else {
      const auto& scalar = *static_cast<XLA_FFI_Scalar*>(attrs.attrs[i]);
      values = {scalar.dtype, 1, scalar.value};
    }
    wire.put(values.dtype);
    wire.put_text(values.data, values.size * width_of(values.dtype));
  }
}

// Returns the error's text, if any.
std::string call(const Target& target, XLA_FFI_CallFrame* frame) try {
  std::lock_guard<std::mutex> lock(one_call);
  Wire& wire = *target.wire;
  wire.put_text(target.symbol.data(), target.symbol.size());
  put_buffers(wire, frame->args.args, frame->args.size);
  put_buffers(wire, frame->rets.rets, frame->rets.size);
  put_attributes(wire, frame->attrs);
  fflush(wire.out);

  const std::string error = wire.get_text();
  for (int64_t i = 0; i < frame->rets.size; i++) {
    const auto& result = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]);
    wire.get_bytes(result.data, bytes_of(result));
  }
  return error;
} catch (const std::runtime_error& error) {
  return error.what();
}

template <size_t Index>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  const std::string error = call(targets[Index], frame);
  XLA_FFI_Error_Create_Args failure{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.c_str(), XLA_FFI_Error_Code_INTERNAL};
  return error.empty() ? nullptr : frame->api->XLA_FFI_Error_Create(&failure);
}

template <size_t... Indices>
auto handlers(std::index_sequence<Indices...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(Indices)>{handler<Indices>...};
}

}  // namespace

extern "C" Wire* open_wire(int in, int out) { return new Wire{fdopen(in, "r"), fdopen(out, "w")}; }

extern "C" XLA_FFI_Handler* new_handler(const char* symbol, Wire* wire) {
  std::lock_guard<std::mutex> lock(one_call);
  targets.push_back({symbol, wire});
  return handlers(std::make_index_sequence<256>()).at(targets.size() - 1);
}
