package Regent::Server::Settings;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# How a server is set up: its variables, its scheduled events and its storage engines.

use parent 'Regent::Server::Session';

use File::Basename 'dirname';
use Regent::Server::Dialect;

async sub read_settings ($self) {
    my $rows = await $self->rows($self->dialect->settings_sql);
    state %old_name;
    my %value;
    for my $row (@$rows) {
        my $name = $old_name{ $row->{name} } //= Regent::Server::Dialect::old_name($row->{name});
        $value{$name} = $row->{value};
        $self->{real_name}{$name} = $row->{name};
    }
    my $on      = sub ($name) { ($value{$name} // '') eq 'ON' ? 1 : 0 };
    my $datadir = $value{datadir} =~ s{/+\z}{}r;
    return $self->{settings} = {
        flavor             => $self->dialect->flavor,
        version            => $self->dialect->version,
        release            => $self->dialect->release,
        server_id          => 0 + $value{server_id},
        uuid               => $value{server_uuid},
        started_at         => 0 + $value{uptime},
        clock              => 0 + $value{clock},
        gtid_mode          => $value{gtid_mode},
        workers            => 0 + ($value{slave_parallel_workers} // $value{slave_parallel_threads} // 0),
        sync_binlog        => 0 + $value{sync_binlog},
        flush_at_commit    => 0 + $value{innodb_flush_log_at_trx_commit},
        log_writer_threads => $on->('innodb_log_writer_threads'),
        log_bin            => $on->('log_bin'),
        strict_gtids       => $on->('gtid_strict_mode'),
        keeps_commit_order => $self->dialect->flavor eq 'mariadb'
            || $on->('slave_preserve_commit_order') && ($value{slave_parallel_type} // '') ne 'DATABASE' ? 1 : 0,
        log_updates        => $on->('log_slave_updates'),
        relay_log_purge    => $on->('relay_log_purge'),
        starts_replicating => ($value{skip_slave_start} // '') eq 'OFF' ? 1 : 0,
        event_scheduler    => $on->('event_scheduler'),
        encrypted_logs     => $on->('binlog_encryption') || $on->('encrypt_binlog'),
        clustered    => $on->('wsrep_on') ? 'Galera' : $value{group_replication_group_name} ? 'Group Replication' : '',
        datadir      => $datadir,
        compresses   => $on->('slave_compressed_protocol'),
        requires_tls => $on->('require_secure_transport'),
        instrumented => $self->dialect->flavor eq 'mariadb' || $on->('performance_schema') ? 1 : 0,
        skips_errors => ($value{slave_skip_errors} // 'OFF') !~ /\A(?:OFF)?\z/             ? 1 : 0,
        binlog_dir   => _absolute($datadir, dirname($value{log_bin_basename}   || 'log')),
        relay_dir    => _absolute($datadir, dirname($value{relay_log_basename} || 'log')),
        pid_file     => _absolute($datadir, $value{pid_file}),
        semisync     => _semisync(\%value, $on),
        %value{qw(basedir socket binlog_format binlog_storage_engine)},
    };
}

sub _absolute ($datadir, $path) { return $path =~ m{\A/} ? $path : $path eq '.' ? $datadir : "$datadir/$path" }

sub _semisync ($value, $on) {
    my $source = sub ($name) { $value->{"rpl_semi_sync_master_$name"} };
    return {
        available       => defined $source->('enabled') ? 1 : 0,
        enabled         => $on->('rpl_semi_sync_master_enabled'),
        active          => $on->('rpl_semi_sync_master_status'),
        waits_alone     => $on->('rpl_semi_sync_master_wait_no_slave'),
        can_acknowledge => defined $value->{rpl_semi_sync_slave_enabled} ? 1 : 0,
        acknowledges    => $on->('rpl_semi_sync_slave_enabled') || $on->('rpl_semi_sync_slave_status'),
        acknowledging   => $on->('rpl_semi_sync_slave_status'),
        wait_point      => $source->('wait_point'),
        timeout         => $source->('timeout'),
        acks            => 0 + ($source->('wait_for_slave_count') // 1),
        clients         => 0 + ($source->('clients')              // 0),
        fallbacks       => 0 + ($source->('no_times')             // 0),
    };
}

async sub has_persisted_read_only ($self) {
    return $self->dialect->can_persist && scalar((await $self->rows($self->dialect->persisted_read_only_sql))->@*);
}

sub enabled_events ($self) {
    return $self->rows(
        q{SELECT event_schema AS db, event_name AS name FROM information_schema.events WHERE status = 'ENABLED' ORDER BY 1, 2}
    );
}

async
    sub has_events ($self) { return scalar((await $self->rows('SELECT 1 FROM information_schema.events LIMIT 1'))->@*) }

async sub nontransactional_tables ($self) {
    my $tables = await $self->rows(
        q{SELECT CONCAT(table_schema, '.', table_name) AS name FROM information_schema.tables WHERE engine IN ('MyISAM', 'Aria')}
            . q{ AND table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema') LIMIT 3});
    return [map { $_->{name} } @$tables];
}

1;
