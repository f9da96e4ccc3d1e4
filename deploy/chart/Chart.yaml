apiVersion: v2
name: triton-mesh
description: A fleet of NVIDIA Triton servers that answers as one and drains without failing a request
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
