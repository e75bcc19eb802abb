// Loads the kernels' libraries, and makes the calls that arrive on its input, as XLA would.
//
//     runner THREADS kernels.so block_kernels.so

#include <dlfcn.h>

#include <deque>
#include <map>

#include "wire.h"

namespace {

// The memory behind one call's frame.
class Call {
 public:
  explicit Call(Wire& wire) : wire_(wire) {}

  std::vector<void*> get_buffers() {
    std::vector<void*> buffers(wire_.get());
    for (void*& pointer : buffers) {
      const auto dtype = XLA_FFI_DataType(wire_.get());
      const int64_t address = wire_.get();
      const auto [dims, size] = get_text();
      XLA_FFI_Buffer buffer{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, nullptr, int64_t(size / 8), reinterpret_cast<int64_t*>(dims)};
      std::vector<char>& data = data_[{address, bytes_of(buffer)}];
      data.resize(bytes_of(buffer));
      wire_.get_bytes(buffer.data = data.data(), data.size());
      pointer = &buffers_.emplace_back(buffer);
    }
    return buffers;
  }

  XLA_FFI_Attrs get_attributes() {
    for (int64_t left = wire_.get(); left; left--) {
      const auto [name, length] = get_text();
      names_.push_back(&spans_.emplace_back(XLA_FFI_ByteSpan{name, length}));
      types_.push_back(XLA_FFI_AttrType(wire_.get()));
      const auto dtype = XLA_FFI_DataType(wire_.get());
      const auto [data, size] = get_text();
      if (types_.back() == XLA_FFI_AttrType_ARRAY) values_.push_back(&arrays_.emplace_back(XLA_FFI_Array{dtype, size / width_of(dtype), data}));
      else values_.push_back(&scalars_.emplace_back(XLA_FFI_Scalar{dtype, data}));
    }
    return {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, int64_t(names_.size()), types_.data(), names_.data(), values_.data()};
  }

 private:
  std::pair<char*, size_t> get_text() {
    std::string& text = texts_.emplace_back(wire_.get_text());
    return {text.data(), text.size()};
  }

  Wire& wire_;
  std::map<std::pair<int64_t, size_t>, std::vector<char>> data_;
  std::deque<std::string> texts_;
  std::deque<XLA_FFI_Buffer> buffers_;
  std::deque<XLA_FFI_ByteSpan> spans_;
  std::deque<XLA_FFI_Array> arrays_;
  std::deque<XLA_FFI_Scalar> scalars_;
  std::vector<XLA_FFI_ByteSpan*> names_;
  std::vector<XLA_FFI_AttrType> types_;
  std::vector<void*> values_;
};

std::string error;

template <class F>
F* find(const std::string& symbol) {
  return reinterpret_cast<F*>(dlsym(RTLD_DEFAULT, symbol.c_str()));
}

void serve(Wire& wire, const XLA_FFI_Api& api) {
  XLA_FFI_Handler* handler = find<XLA_FFI_Handler>(wire.get_text());
  Call call(wire);
  std::vector<void*> args = call.get_buffers(), rets = call.get_buffers();
  std::vector<XLA_FFI_ArgType> arg_types(args.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> ret_types(rets.size(), XLA_FFI_RetType_BUFFER);
  XLA_FFI_CallFrame frame = {};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(args.size()), arg_types.data(), args.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(rets.size()), ret_types.data(), rets.data()};
  frame.attrs = call.get_attributes();

  error.clear();
  handler(&frame);
  wire.put_text(error.data(), error.size());
  for (void* pointer : rets) {
    const auto& result = *static_cast<XLA_FFI_Buffer*>(pointer);
    wire.put_bytes(result.data, bytes_of(result));
  }
  fflush(wire.out);
}

}  // namespace

int main(int count, char** arguments) {
  for (int i = 2; i < count; i++)
    if (!dlopen(arguments[i], RTLD_NOW | RTLD_GLOBAL)) return fprintf(stderr, "%s\n", dlerror());
  find<void(void*)>("sdjax_share_pool")(find<void*(int)>("sdjax_start")(std::stoi(arguments[1])));
  // XLA flushes subnormals on the calling thread alone, and after the pool has started.
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);

  XLA_FFI_Api api = {};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* failure) {
    error = failure->message;
    return reinterpret_cast<XLA_FFI_Error*>(&error);
  };
  Wire wire{stdin, stdout};
  while (ungetc(getc(stdin), stdin) != EOF) serve(wire, api);
}
