# Pushing a tag such as v0.2.0 builds the wheel, tries it, and attaches it to a release of that name.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  wheel:
    # The oldest system that the wheel is for.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      # maturin fails if the program needs a newer glibc than the tag says.
      - run: python3 -m pip wheel . --wheel-dir dist
        env:
          MATURIN_PEP517_ARGS: --compatibility manylinux_2_35
      - run: python3 -m venv ../tried && ../tried/bin/pip install dist/*.whl
      - run: ../tried/bin/mlkiln build --locked
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --verify-tag --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
