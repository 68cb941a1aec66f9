# The toolchain of the wheels: conda-forge's GCC against glibc 2.28, with every library linked statically.
# scripts/wheel/environment.sh installs it, and sets the two variables of the environment that are read here.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR $ENV{WHEEL_ARCH})
set(tools $ENV{WHEEL_FOLDER}/tools)
set(libraries $ENV{WHEEL_FOLDER}/libraries)
set(triple ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu)

set(CMAKE_C_COMPILER ${tools}/bin/${triple}-gcc)
set(CMAKE_CXX_COMPILER ${tools}/bin/${triple}-g++)
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_CROSSCOMPILING_EMULATOR ${tools}/bin/qemu-execve-${CMAKE_SYSTEM_PROCESSOR} -L ${tools}/${triple}/sysroot)
endif()

set(CMAKE_FIND_ROOT_PATH ${libraries} ${tools}/${triple}/sysroot)
set(CMAKE_PREFIX_PATH ${libraries})
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)

set(portable "-pthread -static-libstdc++ -Wl,--as-needed,--gc-sections,-z,noexecstack,-z,relro,-z,now")
set(CMAKE_EXE_LINKER_FLAGS_INIT "${portable} -static-libgcc")
# The extension shares the system's unwinder, with which glibc ends Python's daemon threads.
set(CMAKE_MODULE_LINKER_FLAGS_INIT "${portable}")

set(TENSORFERRY_STATIC_LIBRARIES ${libraries})
