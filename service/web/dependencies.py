from service.web.exchange import engine_of as engine_of
