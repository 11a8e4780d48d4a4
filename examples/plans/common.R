# What the three scripts share. Each writes FOLDER/sites and FOLDER/pooled.json.
library(survival)
folder <- commandArgs(TRUE)[1]
exactly <- glm.control(epsilon = 1e-14)

# Each row goes to the file that `file` names for it.
write_sites <- function(rows, file) {
  for (name in unique(file)) {
    path <- file.path(folder, "sites", paste0(name, ".csv"))
    dir.create(dirname(path), showWarnings = FALSE, recursive = TRUE)
    write.csv(rows[file == name, ], path, row.names = FALSE, na = "")
  }
}

terms_of <- function(fit, estimate = coef(fit)) {
  data.frame(term = names(estimate), estimate = unname(estimate), se = unname(sqrt(diag(as.matrix(vcov(fit))))))
}

write_results <- function(...) {
  results <- list(...)
  jsonlite::write_json(results, file.path(folder, "pooled.json"), digits = NA, auto_unbox = TRUE)
  print(results)
}
