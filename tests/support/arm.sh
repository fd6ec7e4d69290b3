#!/bin/sh
# Cross-compiles the core for Arm, and runs the kernel tests under qemu.
# It needs g++-aarch64-linux-gnu, qemu-user, and the prefix of an Arm Python of .venv's version.
set -eu
prefix=$1
folder=$PWD/build/arm
PATH=$PWD/.venv/bin:$PATH
version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
cmake -B "$folder/cmake" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DPython_EXECUTABLE="$(command -v python)" -DPython_INCLUDE_DIR="$prefix/include/python$version" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$folder/cmake"
pip install --quiet --upgrade --target "$folder/site" --only-binary :all: \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy ml_dtypes pytest
cp -R src/inferry "$folder/site/"
cp "$folder"/cmake/_native*.so "$folder/site/inferry/_native.so"
arm() {
  PYTHONPATH=$folder/site qemu-aarch64 -L /usr/aarch64-linux-gnu "$prefix/bin/python$version" "$@"
}
arm -c 'from inferry import _native; assert "neon" in _native.instruction_sets()'
arm -m pytest -p no:cacheprovider tests/native
