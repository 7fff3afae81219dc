package Regent::Route::Vip;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The built-in move of a virtual address. The helper checks the result on each host.

use Class::Tiny 'cluster';

sub address_of ($server) { return (address => $server->{vip}, interface => $server->{vip_interface}) }

# A host that does not answer keeps the address until first contact; the new host's announcement draws the traffic.
sub withdraw ($self, $change) {
    return $change->{kind} eq 'failover' && $change->{host_answers} ? $self->remove_address($change) : Future->done;
}

sub remove_address ($self, $change) { return $self->_ask(vip_remove => $change->{from}, $change) }

sub publish  ($self, $change) { return $self->_ask(vip_add => $change->{to}, $change) }
sub announce ($self, $change) { return $change->{is_certain} ? $self->publish($change) : Future->done }

async sub _ask ($self, $verb, $server, $change) {
    my $node = $self->cluster->node($server->{id});
    await $node->start;
    return await $node->call($verb => address_of($server), number => $change->{number});
}

1;
