apiVersion: v2
name: borehole
description: Traces unmodified storage servers from the S3 request to the drive
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
