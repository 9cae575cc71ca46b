{{- if include "pombal.makesServiceAccount" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "pombal.serviceAccount" . | quote }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
  annotations: {{ toJson (.Values.serviceAccount.annotations | default dict) }}
{{- end }}
