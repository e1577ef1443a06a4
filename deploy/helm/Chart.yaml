apiVersion: v2
name: draftgate
description: A gateway that routes and tunes speculative decoding across vLLM engines
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
