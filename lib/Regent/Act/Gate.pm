package Regent::Act::Gate;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The one way to each dangerous act.

# `record` is that of the operation that acts, if there is one.

use Class::Tiny qw(cluster), { record => sub { {} } };

sub _server ($self, $id) { return $self->cluster->server($id)->dangerous }

sub confirm ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    my @ids = $record->{votes} ? $record->{voters}->@* : $record->{replicas}->@*;
    return $cluster->lock->confirm($record->{votes} || 1, map { $cluster->server($_) } @ids);
}

sub open_server ($self, $id) { return $self->_server($id)->allow_writes }

async sub kill_server ($self, $id) {
    my $cluster = $self->cluster;
    return await $cluster->node($id)
        ->call(terminate => $cluster->memory->process_of($id), number => $self->record->{number}, seconds => 5);
}

async sub power_off ($self, $change) {
    await $self->confirm;
    return await $self->cluster->routes->power_off($change);
}

async sub withdraw ($self, $change) {
    await $self->confirm;
    return await $self->cluster->routes->withdraw($change);
}

sub remove_address ($self, $change) { return $self->cluster->routes->remove_address($change) }

async sub publish ($self, $change) {
    await $self->cluster->lock->confirm(1, $self->cluster->server($change->{to}{id}));
    return await $self->cluster->routes->publish($change);
}

sub announce ($self, $change) { return $self->cluster->routes->announce($change) }

sub start_replication ($self, $id, $channel, $source) { return $self->_server($id)->start_replication($channel) }

sub start_receiver ($self, $id, $channel, $source, %options) {
    return $self->_server($id)->start_receiver($channel, %options);
}

sub start_applier_afresh ($self, $id, $channel, $grounds) { return $self->_server($id)->start_applier_afresh($channel) }

sub point_at ($self, $id, $channel, $grounds, %source) { return $self->_server($id)->point_at($channel, %source) }

sub point_receiver_at ($self, $id, $channel, @settings) {
    return $self->_server($id)->point_receiver_at($channel, @settings);
}

async sub forget_source ($self, $id, $channel, $grounds) {
    await $self->cluster->server($id)->stop_replication($channel)
        if grep { ($_ // '') ne 'stopped' } @$channel{qw(receiver applier)};
    return await $self->_server($id)->forget_source($channel);
}

sub adopt_own_gtids ($self, $id) { return $self->_server($id)->adopt_own_gtids }

sub reset_binlog ($self, $id, $grounds) { return $self->_server($id)->reset_binlog }

1;
