# Build, publish and audit a release. Copy this to .github/workflows/.
# The build runners are your own, since they hold the QAIRT SDK: Linux x86-64, with QNN_SDK_ROOT set.
name: Release packs
on:
  workflow_dispatch:
    inputs:
      model:
        description: A recipe's name
        default: qwen3-0.6b
permissions:
  contents: read
concurrency: release
env:
  NPUPACK: git+${{ vars.NPUPACK_GIT_URL }}
  REPO: ${{ vars.PACK_REPO }}
jobs:
  build:
    strategy:
      matrix:
        chip: [v75, v81]
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "npupack[sdk] @ $NPUPACK"
      - run: npupack build --chip "$CHIP" -- "$MODEL"
        env:
          MODEL: ${{ inputs.model }}
          CHIP: ${{ matrix.chip }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.chip }}
          path: dist
          compression-level: 0
  publish:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$NPUPACK"
      - uses: actions/download-artifact@v4
      - run: npupack publish dist-* --repo "$REPO"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - run: npupack audit "$REPO@main"
