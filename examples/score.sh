#!/bin/sh
# Calls a scorer over REST: examples/score.sh MODEL AMOUNT [CURL OPTIONS]
model=$1 amount=$2
shift 2
curl -sS -w '\n' "$@" "http://127.0.0.1:8008/v2/models/$model/infer" \
  -d '{"inputs": [{"name": "AMOUNT", "datatype": "FP32", "shape": [1], "data": ['"$amount"']}]}'
