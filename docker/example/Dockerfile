FROM packcall
COPY app.py .
CMD ["serve", "app.py"]
