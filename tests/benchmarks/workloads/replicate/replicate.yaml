pipeline:
  - replicate:
      from: ${secret('SOURCE')}
      to: ${secret('TARGET')}
      tables: [orders, lineitem]
      schema: by_pipecfg
      cursor: updated_at
