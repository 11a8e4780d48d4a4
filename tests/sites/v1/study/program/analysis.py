import covey

print(covey)
