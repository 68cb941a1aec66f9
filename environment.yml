# What the build and the tests need, from conda-forge. The make targets install it into .venv-build where they
# cannot use the system's packages. `conda env create --file environment.yml` reads it too.
name: tensorferry
channels:
  - conda-forge
  - nodefaults
dependencies:
  # These are the tools. conda-gcc-specs has the compiler look in the environment without its being activated.
  - binutils
  - cmake=4
  - conda-gcc-specs
  - curl
  - gcc=14
  - gxx=14
  - make
  - ninja
  - pip
  - python=3.12
  - time
  # These are the libraries of cmake/dependencies.cmake, and GoogleTest.
  - blosc=1
  - cli11=2
  - fmt=12
  - gmock=1.17
  - isa-l=2
  - libboost-headers=1.91
  - libcurl=8
  - libhwy=1.4
  - nlohmann_json=3
  - openssl=3
  - pcre2=10
  - pugixml=1
  - simdjson=4
  - xxhash=0.8
  - yaml-cpp=0.8
  - zstd=1
