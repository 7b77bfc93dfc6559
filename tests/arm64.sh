#!/usr/bin/env bash
# Cross-compiles the kernels for arm64, and runs their tests under qemu-user: `make test-arm64`.
# Debian's arm64 packages are unpacked into build/arm64, and nothing is installed on this machine.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/build/arm64
root=$home/root
site=$home/site

if [ ! -e "$home/fetched" ]; then
  rm -rf "$home"
  mkdir -p "$home"/apt/{lists,archives}/partial "$root"
  touch "$home/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$home/apt" -o "Dir::State::status=$home/apt/status" -o "Dir::Cache=$home/apt")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libjpeg-dev libstdc++6
  for package in "$home"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  # From Debian 13 on, packages count on this link.
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

  # With -0 this script is sys.executable, so that child processes are emulated too.
  cat > "$root/usr/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
  chmod +x "$root/usr/bin/emulated"
  version=$("$root/usr/bin/emulated" -c "import platform; print(platform.python_version())")
  python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > "$home/requirements.txt"
  python -m pip install --quiet --no-compile --target "$site" --only-binary :all: \
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --requirement "$home/requirements.txt" --group kernels
  touch "$home/fetched"
fi

export PYTHONPATH=$site
cmake -S . -B "$home/objects" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$root" \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE="$root/usr/bin/emulated" \
  -Dnanobind_DIR="$(python -E -m nanobind --cmake_dir)" -DFEEDLINE_JPEG=REQUIRED
cmake --build "$home/objects"
rm -rf "$site/feedline"
cp -r src/feedline "$site"
cmake --install "$home/objects" --prefix "$site"

"$root/usr/bin/emulated" -c "from feedline import _native; assert _native.has_neon()"
# Pillow's own jitter is a level off on arm64. test_same_bytes.py holds ours to that of x86-64.
[ $# -gt 0 ] || set -- -k "not jitter_is_exact" tests/native tests/vision/test_{huffman,operations,targets}.py
"$root/usr/bin/emulated" -m pytest --timeout 1800 "$@"
