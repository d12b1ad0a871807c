# Stages of .ci/run: the sdist and the Linux wheels of a release, built without containers.

toolchain=$work/toolchain
builder=$work/builder/bin

# GCC over glibc 2.28 for both processors, and the nvcc that the release workflow takes.
wheel_tools() {
  micromamba create -qy -p "$toolchain" -c conda-forge actionlint shellcheck \
    gxx_impl_linux-{64,aarch64}=14 sysroot_linux-{64,aarch64}=2.28
  python3 -m venv .venv
  "$bin/pip" install uv
  "$bin/uv" venv -q --python "$bin/python" "$work/builder"
  "$bin/uv" pip install -q --python "$builder/python" auditwheel build cibuildwheel cmake ninja \
    patchelf scikit-build-core "jaxlib==$oldest_jax"
  PATH=$bin:$PATH .ci/install_nvcc "$work/cuda"
}

sdist() {
  rm -f dist/jaxops-*
  "$builder/python" -m build --sdist --no-isolation --outdir dist >/dev/null
  mkdir "$work/source"
  tar -xf dist/jaxops-*.tar.gz -C "$work/source" --strip-components 1
}

# Builds the wheel for the processor `$1` from the sdist. Further arguments go to CMake.
manylinux_wheel() {
  local compiler=$toolchain/bin/$1-conda-linux-gnu-g++
  # The C++ library goes inside, since this compiler's is newer than the platform's.
  PATH=$builder:$PATH CXX=$compiler CUDAHOSTCXX=$compiler _PYTHON_HOST_PLATFORM=linux-$1 \
    LDFLAGS='-static-libstdc++ -Wl,--exclude-libs,ALL' CMAKE_ARGS="${*:2}" \
    JAXOPS_EVERY_INSTRUCTION_SET=1 python -m build --wheel --no-isolation --skip-dependency-check \
    --outdir "$work/$1" "$work/source" >"$work/$1.log" 2>&1 || { cat "$work/$1.log"; return 1; }
  PATH=$builder:$PATH auditwheel repair --wheel-dir dist "$work/$1"/*.whl
  "$builder/auditwheel" show dist/*"$1".whl | tr '\n' ' ' |
    grep -E "consistent with +the +following +platform +tag: +\"manylinux_2_(5|1[27]|2[4-8])_$1\""
}

enter_tests_alone() {
  cd "$(mktemp -d -p "$work")"
  cp -r "$checkout"/{tests,pyproject.toml} .
}

wheel_for_x86_64() {
  JAXOPS_CUDA=1 CUDACXX=$work/cuda/nvidia/cu13/bin/nvcc manylinux_wheel x86_64
  local wheel=("$checkout"/dist/*x86_64.whl) python=$work/installed/bin/python
  "$bin/uv" venv -q --python "$(newest_python)" "$work/installed"
  "$bin/uv" pip install -q --compile-bytecode --python "$python" "${wheel[0]}[test]"
  enter_tests_alone
  "$python" -c 'import jaxops; assert jaxops.has_native_kernels("cuda")'
  test_kernels_with "$python" --depth medium tests/test_kernels.py "${hard_cases[@]}"
  without_avx2 "${wheel[0]}"
}

# This processor would stop at the first AVX2 instruction, so it cannot run the newest jaxlib.
without_avx2() {
  local python=$work/without_avx2/bin/python
  apt_install qemu-user-static
  "$bin/uv" venv -q --python "$bin/python" "$work/without_avx2"
  "$bin/uv" pip install -q --compile-bytecode --python "$python" "$1" {jax,jaxlib}=="$oldest_jax"
  qemu-x86_64-static -cpu SandyBridge "$python" -c '
import jaxops
assert jaxops.cumprod([2.0, 3.0], implementation="native").tolist() == [2, 6]' 2>"$work/old.log" ||
    { cat "$work/old.log"; return 1; }
}

# It is tested on glibc 2.28 itself.
wheel_for_aarch64() {
  manylinux_wheel aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
  install_arm_python
  install_for_arm --no-deps dist/*aarch64.whl
  enter_tests_alone
  QEMU_LD_PREFIX=$toolchain/aarch64-conda-linux-gnu/sysroot \
    test_kernels_with "$work/arm/bin/emulated" tests/test_hard_cases.py --depth medium
}

# Neither tool runs the workflow: they check its syntax, and which wheels it would build.
release_workflow() {
  PATH=$toolchain/bin:$PATH actionlint
  local target
  for target in linux:x86_64 linux:aarch64 macos:arm64; do
    "$builder/cibuildwheel" --print-build-identifiers --platform "${target%:*}" --archs "${target#*:}"
  done | diff - <(printf 'cp311-%s\n' manylinux_x86_64 manylinux_aarch64 macosx_arm64)
}
