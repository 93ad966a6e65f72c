# Copy this to .github/workflows/, and check-memory to ci/. Set the repository variable
# MEMTRACE_GIT_URL to memtrace's git URL: the package of that name on PyPI is another project.
name: memory
on: [push, pull_request]
permissions:
  contents: read
  security-events: write
jobs:
  memtrace:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx install "git+${MEMTRACE_GIT_URL:?}"
        env:
          MEMTRACE_GIT_URL: ${{ vars.MEMTRACE_GIT_URL }}
      - run: make CFLAGS=-g CXXFLAGS=-g
      - run: ci/check-memory make test
      - uses: github/codeql-action/upload-sarif@v3
        if: ${{ !cancelled() }}
        with:
          sarif_file: memtrace-reports/run.sarif
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: memtrace-reports
          path: memtrace-reports/
