# Source it from the checkout's root, with a processor as its argument. It installs the wheels' compiler for that
# processor, and points CMake and make at it.
export WHEEL_ARCH=$1 WHEEL_FOLDER=$PWD/build-wheel/$1
case $WHEEL_ARCH in
  x86_64) platform=linux-64 extras=(nasm) ;;
  aarch64) platform=linux-aarch64 extras=() ;;
  *) echo "There are wheels for x86_64 and aarch64, and not for $WHEEL_ARCH." >&2 && exit 1 ;;
esac
[[ $WHEEL_ARCH == "$(uname -m)" ]] || extras+=("qemu-execve-$WHEEL_ARCH")
scripts/install-conda.sh "$WHEEL_FOLDER/tools" "gxx_impl_$platform=14.3" "sysroot_$platform=2.28" \
  ccache 'cmake=3.31' make ninja perl "${extras[@]}"

triple=$WHEEL_ARCH-conda-linux-gnu
# conda-forge's compiler has a file that writes its own folder into each program, as a place to look for libraries.
rm -f "$WHEEL_FOLDER/tools/lib/gcc/$triple"/*/specs

unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH LIBRARY_PATH CMAKE_ARGS CMAKE_PREFIX_PATH MAKEFLAGS
export PATH=$WHEEL_FOLDER/tools/bin:$PATH
export CMAKE_TOOLCHAIN_FILE=$PWD/cmake/manylinux.cmake CMAKE_GENERATOR=Ninja
export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD
