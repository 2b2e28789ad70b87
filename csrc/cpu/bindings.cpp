// The module _fsl_fast: a submodule for each instruction set, and for each build of the engine, that this CPU runs.
#include "casters.h"
#include "cpu/kernels.h"
#include "cpu/own_threads.h"
#include "engine/engine.h"

namespace py = pybind11;
using namespace fsl;

namespace {

template <class... Arguments>
void bind(py::module_& module, const char* name, void (*kernel)(Pool, Arguments...)) {
  module.def(name, [kernel](int threads, std::uintptr_t fork, Arguments... arguments) {
    py::gil_scoped_release unlocked;
    kernel(Pool{threads, reinterpret_cast<Fork*>(fork)}, arguments...);
  });
}

}  // namespace

PYBIND11_MODULE(_fsl_fast, module) {
  py::list built, usable;
  const List<InstructionSet> sets = instruction_sets();
  for (Index i = 0; i < sets.count; ++i) {
    const InstructionSet& set = sets.items[i];
    built.append(set.name);
    if (!set.usable) continue;
    usable.append(set.name);
    py::module_ submodule = module.def_submodule(set.name);
    set.kernels->for_each([&](const char* name, auto* kernel) { bind(submodule, name, kernel); });
  }
  module.attr("built") = py::tuple(built);
  module.attr("usable") = py::tuple(usable);

  py::dict engines;
  const List<EngineBuild> builds = engine_builds();
  for (Index i = 0; i < builds.count; ++i) {
    const EngineBuild& build = builds.items[i];
    if (!build.usable) continue;
    py::module_ submodule = module.def_submodule((std::string("engine_") + build.name).c_str());
    build.engine->for_each([&](const char* name, auto* kernel) { bind(submodule, name, kernel); });
    engines[build.name] = submodule;
  }
  module.attr("engines") = engines;
  module.attr("own_threads") = reinterpret_cast<std::uintptr_t>(&fork_own_threads);
}
