package Regent::Operation::Part::Copy;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Copies one server's data over another's, for a reseed. A subclass knows how for one family.

use Regent::Util::Async qw(now poll);
use Regent::Util::Error 'fail';

# `donor` and `target` are ids; `check` dies if the operation is cancelled.
use Class::Tiny qw(cluster donor target check);

use constant { SERVICE_SECONDS => 900, PROGRESS_SECONDS => 2 };

sub setting ($self, $name) { return $self->cluster->server($self->target)->config->{$name} }

sub show_progress ($self, $bytes) {
    $self->check->();
    return if now < ($self->{shown_at} // 0) + PROGRESS_SECONDS;
    $self->{shown_at} = now;
    return $self->cluster->log->info(sprintf '%d MB copied from %s', $bytes / 1e6, $self->donor);
}

async sub await_program ($self, $id, $name) {
    my $node      = $self->cluster->node($id);
    my $has_ended = async sub { $self->check->(); (await $node->call(program_wait => name => $name))->{ended} };
    return (await poll(SERVICE_SECONDS, $has_ended)) || fail(timeout => "$name did not end within 15 minutes");
}

async sub run_on_target ($self, $name, @command) {
    await $self->cluster->node($self->target)->call(program_start => name => $name, command => \@command);
    return await $self->await_program($self->target, $name);
}

sub run_service ($self, $name) { return $self->run_on_target($name, '/bin/sh', '-c', $self->setting($name)) }

1;
