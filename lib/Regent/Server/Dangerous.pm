package Regent::Server::Dangerous;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The statements that open a server, start a receiver, discard a relay log or a position, or commit a rewind. Only
# Regent::Act::Gate uses this class, and only this class uses their SQL.

use Regent::Util::Async 'failure_of';
use Regent::Util::Error 'error_code';

use Class::Tiny 'server';

# After a power cut a server may not make sense of its master.info or its relay logs, and then changes nothing.
my %IS_DAMAGE = map { $_ => 1 } 1201, 1371, 1380, 1871, 1872;

# Discards the relay log. %source: host, port, user, options, position or by_gtid; password only to replace the
# stored one; reset, to drop what its workers have noted of the relay log too.
async sub point_at ($self, $channel, %source) {
    my %options = $source{options}->%*;
    my %off     = $source{by_gtid} ? () : $self->server->dialect->gtid_options;
    $options{$_} = $off{$_} for grep { exists $channel->{options}{$_} } keys %off;
    my @settings = (
        HOST => $source{host},
        PORT => $source{port},
        USER => $source{user},
        defined $source{password} ? (PASSWORD => $source{password}) : (),
        $source{by_gtid}          ? () : (LOG_FILE => $source{position}{file}, LOG_POS => $source{position}{pos}),
        map { $_ => $options{$_} } sort keys %options,
    );
    my @change = $self->server->dialect->change_sql($channel, $source{by_gtid} // '', @settings);
    my $error  = !$source{reset} && await failure_of($self->server->change_source(@change));
    if ($source{reset} || $error && $IS_DAMAGE{ error_code($error) }) {
        await $self->server->change($self->server->dialect->reset_channel_sql($channel));
        $error = await failure_of($self->server->change_source(@change));
    }
    $error->{message} =~ s/\Q$source{password}\E/xxx/g if ref $error && length $source{password};
    die $error                                         if $error;
    return;
}

# MySQL only: with the applier running, this keeps the relay log.
sub point_receiver_at ($self, $channel, @settings) {
    return $self->server->change($self->server->dialect->change_sql($channel, undef, @settings));
}

sub forget_source ($self, $channel) { return $self->server->change($self->server->dialect->forget_sql($channel)) }

sub reset_binlog ($self) { return $self->server->change($self->server->dialect->reset_binlog_sql) }

async sub reset_gtids ($self, $gtids) {
    await $self->reset_binlog;
    for my $statement ($self->server->dialect->set_gtids_sql($gtids)) {
        await $self->server->change(@$statement);
    }
    return;
}

# A session that was lost has rolled back, and a new one would commit nothing. What is logged is checked afterwards.
async sub commit_rewind ($self) {
    await $self->server->confirm_lock;
    return await $self->server->rewinding->query('COMMIT');
}

async sub adopt_own_gtids ($self) {
    my @statement = $self->server->dialect->adopt_gtids_sql((await $self->server->progress)->{gtids});
    return @statement && await $self->server->change(@statement);
}

sub allow_writes ($self) { return $self->server->change($self->server->dialect->open_sql) }

sub start_replication ($self, $channel) {
    return $self->server->change($self->server->dialect->start_replication_sql($channel));
}

async sub start_receiver ($self, $channel, %options) {
    await $self->server->keep_relay_log($channel) if !$options{afresh};
    return await $self->server->change($self->server->dialect->start_receiver_sql($channel));
}

sub start_applier_afresh ($self, $channel) {
    return $self->server->change($self->server->dialect->start_applier_sql($channel));
}

1;
