package Regent::Operation::Part::Restart;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Restarts one drained server by a command on its host, and sees that it has happened.

use List::Util 'any';
use Regent::Util::Async qw(delay failure_of now value_within);
use Regent::Util::Error qw(error_kind fail);

# `check` dies if the work is cancelled.
use Class::Tiny qw(cluster id check);

# A command may return before the server has begun to stop.
use constant { STOP_SECONDS => 15, CONNECT_SECONDS => 3, POLL_SECONDS => 0.2 };

# One program for both, so that a manager that dies in between leaves no server stopped.
use constant STOP_AND_START =>
    q{sh -c "$1" || { echo "stop_command exited with $?"; exit 1; }; sh -c "$2" || { echo "start_command exited with $?"; exit 1; }};

sub server ($self) { return $self->cluster->server($self->id) }
sub node   ($self) { return $self->cluster->node($self->id) }

# Resolves to undef if it does not answer.
sub start_time ($self) {
    my $reading = $self->cluster->lock->log_in($self->server)->then(sub (@) { $self->server->read_settings });
    return value_within(3, $reading->transform(done => sub ($settings) { $settings->{started_at} }));
}

# $started_at is from before the first attempt. Without a command, it takes stop_command and start_command.
async sub run ($self, $command, $started_at) {
    my ($config, $since) = ($self->server->config, await $self->start_time);
    return if !defined $command && $since && $since != $started_at;
    my @script =
          defined $command ? $command
        : $since           ? (STOP_AND_START, 'sh', @$config{qw(stop_command start_command)})
        :                    $config->{start_command};
    my $name  = 'the restart of ' . $self->id;
    my $error = await failure_of($self->_execute($name, @script));

    # A command that reboots the host takes the SSH session with it.
    die $error if $error && error_kind($error) !~ /\A(?:unreachable|timeout)\z/;
    return await $self->_await_start($started_at);
}

async sub _execute ($self, $name, @script) {
    my $config = $self->server->config;
    my %env = (REGENT_SERVER => $config->{section}, REGENT_HOST => $config->{hostname}, REGENT_PORT => $config->{port});
    await $self->node->start->else(sub ($error, @) { Future->fail(Regent::Util::Error->new(refused => "$error")) });
    await $self->node->call(
        program_start => name => $name,
        command       => ['/bin/sh', '-c', @script],
        env           => \%env,
        stays         => 1
    );
    my $deadline = now + $config->{catch_up_timeout};
    until ((await $self->node->call(program_wait => name => $name))->{ended}) {
        fail(refused => "$name has not ended within catch_up_timeout. Raise that, or use a command that returns")
            if now > $deadline;
        $self->check->();
        await delay(POLL_SECONDS);
    }
    return;
}

async sub _await_start ($self, $started_at) {
    my ($id, $began, $patience) = ($self->id, now, $self->server->config->{catch_up_timeout});
    while (1) {
        my $since = await $self->start_time;
        last if $since && $since != $started_at;
        fail(refused => "the command has ended, and $id has not restarted") if $since && now > $began + STOP_SECONDS;
        fail(timeout => "$id has not answered for $patience s after its restart") if now > $began + $patience;
        $self->check->();
        await delay(POLL_SECONDS);
    }
    return;
}

# A server answers a moment before its receiver has connected.
async sub await_replication ($self) {
    my $deadline = now + CONNECT_SECONDS;
    while (now < $deadline) {
        my $channels = await $self->server->channels->else_done([]);
        last if !any { $_->{receiver} eq 'connecting' } @$channels;
        await delay(POLL_SECONDS);
    }
    return;
}

1;
