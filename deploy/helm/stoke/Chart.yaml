apiVersion: v2
name: stoke
description: A model weight cache and cold-start accelerator
version: 0.2.0
appVersion: dev
kubeVersion: ">=1.28.0-0"
