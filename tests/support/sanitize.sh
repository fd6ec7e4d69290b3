#!/bin/sh
# Runs the kernel tests and the fuzzer on a core with the address and undefined-behaviour sanitizers.
# On AVX-512 VNNI it also runs the AVX VNNI kernels, in that encoding.
set -eu
flags="-fsanitize=address,undefined -fno-sanitize-recover=all -O1"
folder=$PWD/build/sanitized
PATH=$PWD/.venv/bin:$PATH
python -m venv --without-pip "$folder"
packages=$("$folder/bin/python" -c 'import site; print(site.getsitepackages()[0])')
python -c 'import site; print(site.getsitepackages()[0])' > "$packages/outer.pth"
pip install --quiet --no-build-isolation --no-deps --upgrade --target "$packages" . \
  -Cbuild-dir="$folder/cmake" -Ccmake.build-type=None -Ccmake.define.CMAKE_CXX_FLAGS="$flags" \
  -Ccmake.define.INFERRY_AVXVNNI_AS_AVX512=ON
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 FUZZ_CASES=${FUZZ_CASES:-1500} \
  "$folder/bin/python" -m pytest tests/native tests/formats/test_fuzz.py
