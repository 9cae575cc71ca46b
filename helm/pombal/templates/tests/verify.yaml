# Passes if there is a leader, and every member answers with the same rows.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "pombal.name" . }}-test
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "pombal.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - args: [verify]
      {{- include "pombal.tool" . | nindent 6 }}
  volumes:
    {{- include "pombal.volumes" . | nindent 4 }}
