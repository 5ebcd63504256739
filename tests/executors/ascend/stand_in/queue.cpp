// Sends an operator through torch_npu's real task queue, the way that CANN's operators go.

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

// Declared here because torch_npu's header takes most of a minute to compile.
namespace at_npu::native {
struct OpCommand {
  static void RunOpApi(const std::string& name, std::function<int()> launch, bool sync);
};
}  // namespace at_npu::native

extern "C" int stand_in_launch(void* stream, std::int64_t id);

extern "C" void stand_in_enqueue(void* stream, std::int64_t id, int delay_ms) {
  const auto launch = [=] {
    std::this_thread::sleep_for(std::chrono::milliseconds(delay_ms));
    return stand_in_launch(stream, id);
  };
  at_npu::native::OpCommand::RunOpApi("stand_in", launch, false);
}
