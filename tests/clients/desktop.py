"""A desktop on the session's bus, whose user clicks each notification."""

import jeepney
from jeepney.io.blocking import open_dbus_connection

NAME = "org.freedesktop.Notifications"
OWN = jeepney.DBusAddress("/org/freedesktop/Notifications", interface=NAME)
ANSWERS = {
    "GetCapabilities": ("as", (["actions", "body"],)),
    "GetServerInformation": ("ssss", ("test", "test", "1", "1.2")),
    "Notify": ("u", (1,)),
}

with open_dbus_connection() as bus:
    bus.send_and_get_reply(jeepney.message_bus.RequestName(NAME))
    print("ready", flush=True)
    while message := bus.receive():
        member = message.header.fields.get(jeepney.HeaderFields.member)
        if message.header.message_type == jeepney.MessageType.method_call:
            bus.send(jeepney.new_method_return(message, *ANSWERS.get(member, ())))
        if member == "Notify" and "default" in message.body[5]:
            bus.send(jeepney.new_signal(OWN, "ActionInvoked", "us", (1, "default")))
            bus.send(jeepney.new_signal(OWN, "NotificationClosed", "uu", (1, 2)))
