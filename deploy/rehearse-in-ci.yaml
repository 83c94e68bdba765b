# A GitHub Actions workflow that starts a profile on an emulated GPU, and fails unless it holds the load.
# Copy it to .github/workflows/, and set the three variables below. It needs no GPU and downloads no weights.
name: rehearse

on:
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # A new release of vLLM changes nothing in this repository, so look once a week.

permissions:
  contents: read

env:
  PROFILE: qwen.yaml
  GPU: H100
  SAFESERVE_SOURCE: ./safeserve # a clone of safeserve, a wheel, or git+URL

jobs:
  rehearse:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        vllm: ["vllm==0.36.0", "vllm"] # the release that you serve with, and the newest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Allow the network namespace that keeps the rehearsal to itself
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install vLLM's CUDA build, which takes about 10 GB of a runner's 14
        # pip would keep 4 GB of wheels until it ends. uv unpacks them as they come, and links to that copy.
        run: pip install uv && uv pip install --system "$VLLM" "$SAFESERVE_SOURCE"
        env:
          VLLM: ${{ matrix.vllm }}
      - run: safeserve profile check "$PROFILE" --gpu "$GPU" --rehearse --safe-profile-dir "$RUNNER_TEMP/safeserve"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # only for a gated model
      - if: failure()
        name: Show vLLM's log
        run: cat "$RUNNER_TEMP"/safeserve/rehearsals/logs-*/*.log
