# What the build and the tests need, from conda-forge. The make targets install it into .venv-build where they
# cannot use the system's packages. `conda env create --file environment.yml` reads it too.
name: tensorferry
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake>=3.22
  - curl
  - gcc=14
  - gxx=14
  - conda-gcc-specs
  - make
  - ninja
  - pip
  - python=3.12
  - time
  - blosc
  - cli11
  - fmt
  - gmock
  - isa-l
  - libboost-headers
  - libcurl
  - libhwy
  - nlohmann_json
  - openssl=3
  - pcre2
  - pugixml
  - simdjson
  - xxhash
  - yaml-cpp
  - zstd
