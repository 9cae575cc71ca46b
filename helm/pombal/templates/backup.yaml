{{- if and .Values.backup.enabled (not .Values.restore.enabled) }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "pombal.name" . }}-backup
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  schedule: {{ .Values.backup.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            {{- include "pombal.podLabels" (list . "backup") | nindent 12 }}
        spec:
          {{- include "pombal.pod" . | nindent 10 }}
          restartPolicy: Never
          containers:
            - args: [backup, {{ .Values.backup.url | default "/backups" | quote }}, --keep, "{{ .Values.backup.keep }}"{{ with .Values.backup.keepOther }}, --keep-other, {{ quote . }}{{ end }}]
              {{- include "pombal.tool" . | nindent 14 }}
                {{- if not .Values.backup.url }}
                - { name: backups, mountPath: /backups }
                {{- end }}
          volumes:
            {{- include "pombal.volumes" . | nindent 12 }}
            {{- if not .Values.backup.url }}
            - name: backups
              persistentVolumeClaim: { claimName: {{ .Values.backup.existingClaim | quote }} }
            {{- end }}
{{- end }}
