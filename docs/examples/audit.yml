# Audit the published packs every day. Copy this to .github/workflows/.
# Keep the released manifests as released/<pack>/MANIFEST.json, and the public key as PUBLIC.pem.
# Variables: NPUPACK_GIT_URL (with @<commit> at its end) and PACK_REPO (owner/repo, or a mirror's URL).
name: Audit published packs
on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      NPUPACK: git+${{ vars.NPUPACK_GIT_URL }}
      REPO: ${{ vars.PACK_REPO }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$NPUPACK"
      - run: npupack audit "$REPO" --expect released --key PUBLIC.pem --strict
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # for private or gated repositories
