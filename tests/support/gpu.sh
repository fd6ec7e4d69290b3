#!/bin/sh
# The torch backend's checks and a short benchmark: on a CUDA GPU, or on the CPU if there is none.
set -e
python=${1:-python3}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')
echo "The device is $device."  # First, so that a run that fails says it too.
export HF_HUB_OFFLINE=1
pytest="$python -m pytest --device $device --quiet"

# The checks of a GPU's memory fill it, so they run alone.
$pytest --numprocesses auto --maxprocesses 8 -m "not slow" -k "not test_memory_" \
  tests/gpu/*.py tests/models/test_torch_*.py tests/images/test_families.py
$pytest -k test_memory_ tests/gpu/*.py
"$python" -m benchmarks.torch_backend --device "$device"
if [ "$device" = cpu ]; then
  echo "PyTorch finds no CUDA GPU. This ran on the CPU, so it shows nothing about a GPU."
fi
