# Installs the shells' completions below `folder`, where each shell looks for them. The program prints them.
function(install_completions folder)
  set(shells bash zsh fish)
  set(files bash-completion/completions/tensorferry zsh/site-functions/_tensorferry
    fish/vendor_completions.d/tensorferry.fish)
  list(TRANSFORM CMAKE_CROSSCOMPILING_EMULATOR REPLACE ".+" "\"\\0\"" OUTPUT_VARIABLE emulator)
  list(JOIN emulator " " emulator)
  foreach(shell file IN ZIP_LISTS shells files)
    cmake_path(GET file PARENT_PATH parent)
    set(script ${PROJECT_BINARY_DIR}/completions/${file})
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/completions/${parent})
    install(CODE "execute_process(COMMAND ${emulator} \"$<TARGET_FILE:tensorferry_cli>\" completions ${shell}
      OUTPUT_FILE \"${script}\" COMMAND_ERROR_IS_FATAL ANY)")
    install(FILES ${script} DESTINATION ${folder}/${parent})
  endforeach()
endfunction()
