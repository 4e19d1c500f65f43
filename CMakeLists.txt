# Compiles nothing. It offers the targets that MLIR projects have: `check-dtensor`, `check-dtensor-lit`, and ctest.
cmake_minimum_required(VERSION 3.20)
project(dtensor-lower LANGUAGES NONE)

set(DEV "${PROJECT_SOURCE_DIR}/tools/dev")
set(LIT "${DEV}" lit --verbose test/lit)
set(IN_SOURCE WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

add_custom_target(check-dtensor COMMAND "${DEV}" test ${IN_SOURCE} USES_TERMINAL COMMENT "Running all tests")
add_custom_target(check-dtensor-lit COMMAND ${LIT} ${IN_SOURCE} USES_TERMINAL COMMENT "Running the lit tests")

enable_testing()
add_test(NAME lit COMMAND ${LIT} ${IN_SOURCE})
foreach(suite unit e2e fuzz)
  add_test(NAME ${suite} COMMAND "${DEV}" pytest test/${suite} ${IN_SOURCE})
endforeach()
