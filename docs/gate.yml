# Copy this to .github/workflows/gate.yml in the app's repository, whose workspace is here evals/.
# Set `[store] remote` there, and in the repository:
#   the variable META_HARNESS_PACKAGE, to the URL that pip installs meta-harness from, such as a wheel's;
#   the variables STORE_ENDPOINT_URL and STORE_REGION;
#   the secrets STORE_KEY_ID and STORE_SECRET_KEY, to keys that can only read the remote;
#   the same secrets in an environment `main` that is limited to that branch, to keys that can write.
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
    # An environment's secrets replace the repository's. So no pull request can write to the remote.
    environment: ${{ github.event_name == 'push' && 'main' || '' }}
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
      - run: pip install "meta-harness-flows[s3] @ ${PACKAGE:?Set the variable META_HARNESS_PACKAGE}"
        env:
          PACKAGE: ${{ vars.META_HARNESS_PACKAGE }}
      # A pull request is checked out as its merge into the target branch, so HEAD^ is that branch.
      - run: meta-harness -C "$WORKSPACE" gate --base HEAD^
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          AWS_ENDPOINT_URL: ${{ vars.STORE_ENDPOINT_URL }}
          AWS_DEFAULT_REGION: ${{ vars.STORE_REGION }}
          AWS_ACCESS_KEY_ID: ${{ secrets.STORE_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.STORE_SECRET_KEY }}
