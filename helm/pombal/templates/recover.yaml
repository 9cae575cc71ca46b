{{- if .Values.recover.enabled }}
{{- $pod := printf "%s-%d" (include "pombal.name" .) (int .Values.recover.member) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "pombal.name" . }}-recover
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  template:
    metadata:
      labels:
        {{- include "pombal.podLabels" (list . "recover") | nindent 8 }}
    spec:
      {{- include "pombal.pod" . | nindent 6 }}
      # It is refused until the member has stopped.
      restartPolicy: OnFailure
      containers:
        - args: [member, recover, --yes]
          resources: {{ toJson .Values.resources }}
          {{- include "pombal.container" (list . $pod) | nindent 10 }}
            - { name: data, mountPath: /var/lib/pombal }
      volumes:
        {{- include "pombal.volumes" . | nindent 8 }}
        - name: data
          persistentVolumeClaim: { claimName: data-{{ $pod }} }
{{- end }}
