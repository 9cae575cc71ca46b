apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
data:
  pombal.toml: |
    {{- include "pombal.settings" . | nindent 4 }}
    cluster.peers = [
    {{- range until (int .Values.replicas) }}
      "{{ include "pombal.name" $ }}-{{ . }}.{{ include "pombal.peerSuffix" $ }}",
    {{- end }}
    ]
