package Regent::Test::ProxySQL::Monitor;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Moves servers between the hostgroups of mysql_replication_hostgroups by their read_only, at runtime only.

use Future;
use IO::Async::Loop;
use List::Util 'uniq';
use Regent::Test::ProxySQL::Backend;

use Class::Tiny 'runtime';

async sub run ($self) {
    my $runtime = $self->runtime;
    while (1) {
        await IO::Async::Loop->new->delay_future(after => $runtime->seconds('monitor_read_only_interval'));
        next if !$runtime->is_on('monitor_enabled');
        await Future->needs_all(map { $self->_check($_) } $self->_watched);
    }
}

# One row that is not offline is enough, and the result then applies to the server's OFFLINE_SOFT rows too.
sub _watched ($self) {
    my @hostgroups = map { @$_{qw(writer_hostgroup reader_hostgroup)} } $self->runtime->pairs->@*;
    return uniq map { $_->address } grep { $_->status !~ /OFFLINE/ } map { $self->runtime->hostgroup($_) } @hostgroups;
}

async sub _check ($self, $address) {
    my $read_only = await $self->_ask($address)->else(sub ($, $kind = '', @) { $self->_unanswered($address, $kind) });
    return if !defined $read_only;
    $self->_place($address, $read_only, $_) for $self->runtime->pairs->@*;
    return;
}

async sub _ask ($self, $address) {
    my $runtime = $self->runtime;
    my $seconds = $runtime->seconds('monitor_read_only_timeout');
    my $backend = $self->{backends}{$address};
    if (!$backend || $backend->is_closed) {
        my ($hostname, $port) = split ' ', $address;
        $backend = $self->{backends}{$address} =
            Regent::Test::ProxySQL::Backend->new(hostname => $hostname, port => $port);
        await $backend->log_in(map({ $runtime->variable("monitor_$_") } qw(username password)), $seconds);
    }
    my @answer = await $backend->within($seconds, $backend->query('SELECT @@global.read_only read_only'));
    $self->{timeouts}{$address} = 0;
    return @answer > 1 ? unpack('C/a', $answer[-2]) ne '0' : undef;
}

# A server that stays silent is taken for read-only. One that refuses the connection stays where it is.
sub _unanswered ($self, $address, $kind) {
    my $timeouts = $self->{timeouts}{$address} = $kind eq 'timeout' ? 1 + ($self->{timeouts}{$address} // 0) : 0;
    return Future->done($timeouts >= $self->runtime->variable('monitor_read_only_max_timeout_count') ? 1 : undef);
}

# A writable server that is a writer already is left alone, with or without a reader's row.
sub _place ($self, $address, $read_only, $pair) {
    my ($writer, $reader) = map { $self->_row_in($_, $address) } @$pair{qw(writer_hostgroup reader_hostgroup)};
    if ($read_only && $writer) {
        $self->_copy($writer, $pair->{reader_hostgroup}) if !$reader;
        $writer->set_status('OFFLINE_HARD');
    }
    elsif (!$read_only && $reader && !$writer) {
        $self->_copy($reader, $pair->{writer_hostgroup});
        $reader->set_status('OFFLINE_HARD') if !$self->runtime->is_on('monitor_writer_is_also_reader');
    }
    else { return }
    return $self->runtime->purge;
}

sub _row_in ($self, $hostgroup, $address) {
    my ($server) =
        grep { $_->address eq $address && $_->status ne 'OFFLINE_HARD' } $self->runtime->hostgroup($hostgroup);
    return $server;
}

# The copy is OFFLINE_SOFT if its source is, unless it revives a row that has not been purged yet.
sub _copy ($self, $server, $hostgroup) {
    $server->set_status('ONLINE') if $server->status eq 'SHUNNED';
    my %row = ($server->row->%*, hostgroup_id => $hostgroup);
    $row{status} = 'ONLINE' if $self->runtime->find(\%row);
    return $self->runtime->put(\%row);
}

1;
