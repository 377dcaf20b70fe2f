# Copy this to .github/workflows/gate.yml in the app's repository, whose workspace is here evals/.
# Set the repository's variable META_HARNESS_PACKAGE to what pip installs meta-harness from, such as a wheel.
name: gate

on:
  pull_request:
  push:
    branches: [main]  # Fills the cache that every pull request starts from.

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      WORKSPACE: evals
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install "${PACKAGE:?Set the variable META_HARNESS_PACKAGE}"
        env:
          PACKAGE: ${{ vars.META_HARNESS_PACKAGE }}
      - id: cache
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.WORKSPACE }}/store
          key: gate-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gate-
      # A pull request is checked out as its merge into the target branch, so HEAD^ is that branch.
      - run: meta-harness -C "$WORKSPACE" gate --base HEAD^
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
      # After a failure too, so that no reply is paid for twice.
      - if: always() && steps.cache.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: ${{ env.WORKSPACE }}/store
          key: ${{ steps.cache.outputs.cache-primary-key }}
