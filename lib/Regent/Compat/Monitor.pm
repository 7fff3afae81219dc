package Regent::Compat::Monitor;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_master_monitor: detects, and leaves the failover to its caller.

use parent 'Regent::Compat::Manager';

sub is_interactive ($self) { return $self->option(interactive => 1) }
sub checked_exit   ($self) { return 0 }

sub primary_is_dead ($self, $watcher, $operation) {
    my $server = $self->config->find_server($operation->record->{primary});
    say "Master $server->{hostname} is dead!\nIP Address: $server->{ip} Port: $server->{port}";
    $watcher->stop($self->{exit} = 20);
    return 0;
}

1;
