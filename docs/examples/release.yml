# Build, publish and audit a release. Copy this to .github/workflows/.
# The build runners are your own, since they hold the QAIRT SDK: Linux x86-64, with QNN_SDK_ROOT set.
# Variables: NPUPACK_GIT_URL (with @<commit> at its end) and PACK_REPO. Secrets: HF_TOKEN and SIGNING_KEY.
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
      - name: Take PyTorch's CPU build, where its index can be reached
        run: pip install --no-deps --retries 1 --timeout 10 --index-url https://download.pytorch.org/whl/cpu torch==2.13.0 || true
      - run: pip install "npupack[sdk] @ $NPUPACK"
      - run: npupack build --chip "$CHIP" -- "$MODEL"
        env:
          MODEL: ${{ inputs.model }}
          CHIP: ${{ matrix.chip }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # for a private or gated source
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
      - name: Sign and publish, without writing the key to disk
        run: printenv SIGNING_KEY | npupack publish dist-* --repo "$REPO" --sign /dev/stdin --message "Release $MODEL"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          MODEL: ${{ inputs.model }}
      - run: npupack audit "$REPO@main"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
