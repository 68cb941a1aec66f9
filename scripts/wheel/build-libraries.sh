#!/usr/bin/env bash
# build-libraries.sh ARCH [PACKAGE...]: builds the wheels' static libraries into build-wheel/ARCH/libraries, or only
# those of the named packages. It skips those that are there.
#
# The sources are Debian's or Ubuntu's, so they are the releases that the tests run on, with the security updates.
# Their builds will not do: they need a newer glibc, and their libcurl needs thirty more libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/wheel/environment.sh "$1"
shift

apt=$PWD/scripts/user-apt.sh prefix=$WHEEL_FOLDER/libraries
export CC="ccache $triple-gcc" CXX="ccache $triple-g++" AR=$triple-ar RANLIB=$triple-ranlib
export CFLAGS="-O2 -fPIC -ffunction-sections -fdata-sections -fstack-protector-strong -D_FORTIFY_SOURCE=2"
CFLAGS+=" -ffile-prefix-map=$WHEEL_FOLDER/="
export CXXFLAGS=$CFLAGS MAKEFLAGS=-j$(nproc)

# apt unpacks sources with dpkg-source, which a system without a compiler lacks.
provide_dpkg_source() {
  local folder=$PWD/build-wheel/dpkg
  command -v dpkg-source > /dev/null && return
  scripts/install-conda.sh "$folder" bzip2 patch xz
  if [[ ! -f $folder/usr/bin/dpkg-source ]]; then
    (cd "$folder" && "$apt" apt-get download libdpkg-perl dpkg-dev)
    for package in "$folder"/{libdpkg-perl,dpkg-dev}_*.deb; do dpkg --extract "$package" "$folder"; done
    sed -i '1s|.*|#!/usr/bin/env perl|' "$folder/usr/bin/dpkg-source"
  fi
  export PATH=$PATH:$folder/bin:$folder/usr/bin PERL5LIB=$folder/usr/share/perl5
}

# Unpacks the newest source of a package, and enters it. A mirror may list an update before it has its source.
enter_source() {
  local version
  for version in $("$apt" apt-cache showsrc "$1" | sed -n 's/^Version: //p' | sort --version-sort --reverse --unique); do
    if "$apt" apt-get source "$("$apt" apt-cache showsrc "$1" | sed -n '1s/^Package: //p')=$version"; then
      cd ./*/
      notice "$1" "$version" debian/copyright LICENSE* COPYING*
      return
    fi
    echo "warning: the source of $1 $version cannot be downloaded, so the wheel will lack that update." >&3
    [[ -z ${RELEASE:-} ]] || return 1
    rm -rf ./*
  done
  return 1
}

# notice PACKAGE VERSION FILE...: keeps those of the files that exist as the package's licence.
notice() {
  local file
  {
    printf '\n======== %s %s ========\n' "$1" "$2"
    for file in "${@:3}"; do
      if [[ -f $file ]]; then echo && cat "$file"; fi
    done
  } > "$prefix/licenses/$1"
}

headers_only() {
  "$apt" apt-get download "$1"
  dpkg --extract ./*.deb .
  cp --recursive usr/include "$prefix"
  notice "$1" "$(dpkg-deb --field ./*.deb Version)" usr/share/doc/*/copyright
}

with_cmake() {
  CC= CXX= cmake -B objects -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib \
    -DBUILD_SHARED_LIBS=OFF -DBUILD_TESTING=OFF "$@"
  cmake --build objects --target install
}

build() {
  case $1 in
    libboost-dev) headers_only "$("$apt" apt-cache depends "$1" | sed -n 's/^ *Depends: //p')" ;;
    libcli11-dev | nlohmann-json3-dev) headers_only "$1" ;;
    *) from_source "$1" ;;
  esac
}

from_source() {
  enter_source "$1"
  case $1 in
    libblosc-dev)
      with_cmake -DBUILD_{SHARED,TESTS,FUZZERS,BENCHMARKS}=OFF -DDEACTIVATE_SNAPPY=OFF \
        -DPREFER_EXTERNAL_{LZ4,ZLIB,ZSTD}=ON
      ;;
    libcurl4-openssl-dev)
      # src/store/remote/http.cc finds the certificates. A cross build would take poll() for broken.
      with_cmake -DHTTP_ONLY=ON -DBUILD_CURL_EXE=OFF -DCURL_USE_OPENSSL=ON -DCURL_USE_{LIBPSL,LIBSSH2}=OFF \
        -DUSE_LIBIDN2=OFF -DCURL_ZLIB=OFF -DENABLE_THREADED_RESOLVER=ON -DCURL_CA_{BUNDLE,PATH}=none \
        -DCURL_DISABLE_OPENSSL_AUTO_LOAD_CONFIG=ON -DHAVE_POLL_FINE=ON
      ;;
    libfmt-dev) with_cmake -DFMT_{DOC,TEST}=OFF ;;
    libgtest-dev) with_cmake -DCMAKE_CXX_FLAGS_RELEASE=-O0 ;;
    libhwy-dev) with_cmake -DHWY_ENABLE_{CONTRIB,EXAMPLES,TESTS}=OFF ;;
    libisal-dev)
      make --file Makefile.unx lib units=crc host_cpu="$WHEEL_ARCH" CC="$CC $CFLAGS" AR="$AR" \
        arch="${WHEEL_ARCH/x86_64/}"
      install -D bin/isa-l.a "$prefix/lib/libisal.a"
      install -D include/crc.h "$prefix/include/isa-l/crc.h"
      ;;
    liblz4-dev) make -C lib install BUILD_SHARED=no PREFIX="$prefix" LIBDIR="$prefix/lib" ;;
    libpcre2-dev) with_cmake -DPCRE2_BUILD_{PCRE2GREP,TESTS}=OFF -DPCRE2_STATIC_PIC=ON ;;
    libpugixml-dev) with_cmake ;;
    libsimdjson-dev) with_cmake -DSIMDJSON_DEVELOPER_MODE=OFF ;;
    libsnappy-dev)
      # Debian's source builds the static library beside a shared one, and fails without that.
      with_cmake -DSNAPPY_BUILD_{BENCHMARKS,TESTS}=OFF -DBUILD_SHARED_LIBS=ON
      rm "$prefix"/lib/libsnappy.so*
      ;;
    libssl-dev)
      # It reads no configuration and loads no modules, since the host's are for another OpenSSL.
      perl Configure "linux-$WHEEL_ARCH" --prefix=/usr --libdir=lib --openssldir=/etc/ssl \
        no-{autoload-config,dso,engine,legacy,module,shared,tests} \
        no-{aria,bf,camellia,cast,cmp,cms,comp,ct,dtls,ec2m,idea,mdc2,rc2,rc4,seed,sm2,sm3,sm4,srp,ts,whirlpool}
      make build_libs
      cp libcrypto.a libssl.a "$prefix/lib"
      install -D --target-directory "$prefix/include/openssl" include/openssl/*.h
      ;;
    libxxhash-dev)
      make libxxhash.a CFLAGS="$CFLAGS -O3"
      cp libxxhash.a "$prefix/lib"
      cp xxhash.h "$prefix/include"
      ;;
    libyaml-cpp-dev) with_cmake -DYAML_CPP_BUILD_{CONTRIB,TESTS,TOOLS}=OFF ;;
    libzstd-dev)
      CFLAGS+=" -O3" make -C lib install-static install-includes ZSTD_LEGACY_SUPPORT=0 PREFIX="$prefix" LIBDIR="$prefix/lib"
      ;;
    zlib1g-dev)
      ./configure --static --prefix="$prefix"
      make install
      ;;
    *) echo "$0 does not know how to build $1." && return 1 ;;
  esac
}

# Blosc and libcurl need the first five.
(($#)) || set -- liblz4-dev libsnappy-dev libssl-dev libzstd-dev zlib1g-dev $(scripts/library-packages.sh)
mkdir -p "$prefix"/{built,include,lib,licenses}
provide_dpkg_source
exec 3>&2
for package; do
  [[ -f $prefix/built/$package ]] && continue
  echo "Building $package for $WHEEL_ARCH"
  folder=$WHEEL_FOLDER/sources/$package
  rm -rf "$folder"
  mkdir -p "$folder"
  trap 'tail --verbose --lines=40 "$folder.log"' EXIT
  (
    cd "$folder"
    build "$package"
  ) &> "$folder.log"
  trap - EXIT
  rm -rf "$folder"
  touch "$prefix/built/$package"
done
