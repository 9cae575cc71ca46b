apiVersion: v2
name: pombal
description: A replicated storage provider for the Streamr Network and the Pombo messenger
type: application
version: 0.1.0
appVersion: "0.1.0"
# For the pause before a stop, which the image has no shell for.
kubeVersion: ">=1.30.0-0"
