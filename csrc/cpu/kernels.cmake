# How the CPU kernels are compiled, for the extension and for the test programs that run them without Python.
get_filename_component(FSL_CSRC ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
set(FSL_SHARED_SOURCES checks.cpp cpu/own_threads.cpp cpu/pages.cpp cpu/pool.cpp)
list(TRANSFORM FSL_SHARED_SOURCES PREPEND ${FSL_CSRC}/)

# Compiles SOURCE, which defines the table TABLE, into TARGET. Further arguments are compiler flags.
function(add_table target source table vector_bytes)
  add_library(${table} OBJECT ${FSL_CSRC}/${source})
  target_include_directories(${table} PRIVATE ${FSL_CSRC})
  target_compile_definitions(${table} PRIVATE FSL_TABLE=${table} FSL_VECTOR_BYTES=${vector_bytes})
  # No -ffast-math: NaN must propagate, and sums must keep their order.
  target_compile_options(${table} PRIVATE -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${table}>)
endfunction()

function(add_instruction_set target name vector_bytes)
  add_table(${target} cpu/kernels.cpp ${name}_kernels ${vector_bytes} ${ARGN})
endfunction()

function(add_engine target name vector_bytes)
  add_table(${target} engine/engine.cpp ${name}_engine ${vector_bytes} ${ARGN})
endfunction()
