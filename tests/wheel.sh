#!/usr/bin/env bash
# Use samplewise as a new user does: from a wheel, with no extras, in a clean environment outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps "$checkout"
# Compiling all of torch would take longer than the rest; Python compiles what it imports.
env/bin/pip install --quiet --no-compile --constraint "$checkout/constraints.txt" samplewise-*.whl

# The digits come with the wheel.
env/bin/samplewise train image --channels 8 --width 32 --schedule "8 epochs" --workers 2
env/bin/samplewise eval runs/image --json | env/bin/python -c 'import json; assert json.loads(input())["accuracy"] > 0.9'

env/bin/pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$(echo samplewise-*.whl)[image]"
printf 'P1 8 8 %s' "$(printf '1 1 1 0 0 1 1 1 %.0s' {1..8})" > one.pbm  # a white stroke on black
env/bin/samplewise predict runs/image one.pbm | grep $'^one.pbm\t1\t'

# So do the report's template and script.
env/bin/samplewise report runs/image
grep -q 'Plotly.react(this.plot' runs/image/report.html
echo "The wheel installs, trains, evaluates, predicts and reports."
