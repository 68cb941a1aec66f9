# The unit tests and the fuzzer, which share the fuzz targets.
file(GLOB fuzz_targets CONFIGURE_DEPENDS tests/fuzz/*_targets.cc)

if(TENSORFERRY_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/unit/*.cc)
  add_executable(unit_tests ${test_sources} ${fuzz_targets})
  target_include_directories(unit_tests PRIVATE src)
  set_source_files_properties(tests/unit/corpus_test.cc
    PROPERTIES COMPILE_DEFINITIONS TENSORFERRY_CORPUS="${PROJECT_SOURCE_DIR}/tests/fuzz/corpus")
  # Tests are many and short: compiling them takes longer than running them.
  target_compile_options(unit_tests PRIVATE -O0)
  target_link_libraries(unit_tests PRIVATE tensorferry GTest::gmock GTest::gtest_main)
  unite_folders(unit_tests)

  add_executable(simulate_pod tests/pod/simulate.cc)
  target_include_directories(simulate_pod PRIVATE src)
  target_link_libraries(simulate_pod PRIVATE tensorferry)
endif()

if(TENSORFERRY_FUZZ)
  add_executable(fuzz tests/fuzz/libfuzzer.cc ${fuzz_targets})
  target_include_directories(fuzz PRIVATE src)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz PRIVATE tensorferry)
endif()
