#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The samples, in a real failover, with keepalived and with msmtp as sendmail. ProxySQL and ipmitool are stood in for.

use lib 't/lib';
use Regent::Test::Lab;
use Encode 'decode';
use IO::Socket::IP;
use MIME::QuotedPrint 'decode_qp';
use POSIX '_exit';
use Test::More;
use Regent::Test;
use Regent::Test::ProxySQL;
use Regent::Test::Util qw(checkout end_process program run_or_die);

needs('root, iproute2 and nftables', $ENV{REGENT_IN_LAB});
needs("$_; run tools/setup",         program($_)) for qw(logrotate keepalived msmtp);

use constant { BRIDGE => '192.0.2.254', HOOK_VIP => '192.0.2.200', KEEPALIVED_VIP => '192.0.2.201' };

my $samples = checkout->child('samples');
my $lab     = Regent::Test::Lab->new;
my $box     = sandbox(lab => $lab, gtid => 1);
my ($first, $second, $third) = $box->databases;
my $directory = $box->directory;
my $proxy     = Regent::Test::ProxySQL->start($box, ip => BRIDGE, follows_read_only => 1);
my $mailbox   = $directory->child('mailbox')->touch;
my %env       = (
    PATH            => "$directory:${\ checkout}/bin:$ENV{PATH}",
    HOME            => "$directory",
    HA_RSCTMP       => "$directory",
    OCF_RESKEY_conf => $box->config
);

my $postman = start_postman();
END { local $? = $?; end_process($postman) }
symlink program('msmtp'), "$directory/sendmail" or die "symlink: $!";
$directory->child('.msmtprc')->spew("account default\nhost ${\ BRIDGE}\nfrom regent\@example.com\n");
$directory->child('admin.cnf')->spew(
    sprintf qq{[client]\nhost=%s\nport=%d\nuser=%s\npassword="%s"\n},
    split(/:/, $proxy->admin_address),
    $proxy->user, $proxy->password
);
$proxy->admin('UPDATE mysql_servers SET max_connections = 77', 'LOAD MYSQL SERVERS TO RUNTIME');
$first->directory->child('tracked')->spew("0\n");
my @keepalived = map { start_keepalived($_) } $box->databases;
END { local $? = $?; end_process($_) for @keepalived }

$box->hook(ipmitool => 'echo Chassis Power is off');
$directory->child('all')->spew(
    map { "$samples/hooks/$_ \"\$@\" || exit\n" } 'vip ' . HOOK_VIP . '/24 eth0',
    'keepalived tracked',
    "proxysql $directory/admin.cnf 10"
);
$_->directory->child('.bashrc')->spew("cd\n") for $box->databases;
$box->write_config(
    (map { $_ => "sh $directory/all" } qw(master_ip_failover_script master_ip_online_change_script)),
    shutdown_script => "$samples/hooks/ipmi-power-off bmc ADMIN secret",
    report_script   => "$samples/hooks/mail-report --to=dba\@example.com",
    manager_log     => "$directory/app.log",
);

sub agent ($action) { return $box->command("$samples/pacemaker", $action, { env => \%env })->exit_code }

sub holders ($address) {
    my $has_it = sub ($host) {
        grep { m{\A\Q$address\E/} } $lab->addresses($host);
    };
    return join ' ', grep { $has_it->($_->host) } $box->databases;
}

# With the configuration in the hook's comment.
sub start_keepalived ($database) {
    my ($home, $address) = ($database->directory, KEEPALIVED_VIP);
    my ($config) = $samples->child('hooks/keepalived')->slurp =~ /In keepalived\.conf.*\n((?:#  .*\n)+)/;
    $home->child('keepalived.conf')
        ->spew($config =~ s/^#//mgr =~ s{\S+/not-primary}{$home/tracked}r =~ s/192\.0\.2\.10\b/$address/r);
    my @files = ("--use-file=$home/keepalived.conf", "--pid=$home/keepalived.pid", "--vrrp_pid=$home/vrrp.pid");
    return $database->host->start([program('keepalived'), qw(--dont-fork --vrrp --no-syslog --log-console), @files],
        log => "$home/keepalived.log");
}

sub keepalived_chooses ($database) {
    my $has_moved = eval {
        wait_until 'the address has moved',
            sub { holders(KEEPALIVED_VIP) eq $database }
    };
    return ok($has_moved, "keepalived gives $database the address")
        || diag $database->directory->child('keepalived.log')->slurp;
}

sub proxy_layout ($table = 'disk.mysql_servers') {
    my %name = map { $_->ip => $_->name } $box->databases;
    return [map { "$_->{hostgroup_id} $name{$_->{hostname}} $_->{status} $_->{max_connections}" }
            $proxy->admin("SELECT * FROM $table WHERE hostgroup_id < 30 ORDER BY hostgroup_id, hostname")];
}

# An SMTP server that keeps the last mail.
sub start_postman () {
    my $listener = IO::Socket::IP->new(LocalPort => 25, LocalHost => '0.0.0.0', Listen => 5, Timeout => 1)
        or die "listen: $@";
    my $test = $$;
    my $pid  = fork // die "fork: $!";
    return $pid if $pid;
    while (getppid == $test) { take_mail($listener->accept // next) }
    return _exit(0);
}

sub take_mail ($client) {
    print {$client} "220 ready\r\n";
    while (my $command = readline $client) {
        if ($command =~ /\ADATA/) {
            print {$client} "354 go on\r\n";
            local $/ = "\r\n.\r\n";
            $mailbox->spew_raw(readline($client) =~ s/\.\r\n\z//r =~ s/^\.//mgr =~ tr/\r//dr);
        }
        print {$client} $command =~ /\AQUIT/ ? "221 bye\r\n" : "250 ok\r\n";
    }
    return;
}

# Runs the hook with an ordinary user's PATH, and with $sbin as /usr/sbin. Returns what arrives.
sub mail_with ($sbin, $prefix, @arguments) {
    $mailbox->spew('');
    my @command = (qw(env PATH=/usr/bin:/bin), "HOME=$directory", @$prefix, "$samples/hooks/mail-report");
    eval {
        run_or_die(
            qw(unshare --mount sh -c),
            'mount --bind "$0" /usr/sbin && exec "$@"',
            $sbin, @command, '--to=dba@example.com', @arguments
        );
    } // diag $@;
    return $mailbox->slurp_raw;
}

subtest 'mail-report' => sub {
    my ($sbin, $empty) = map { Path::Tiny->tempdir } 1 .. 2;
    symlink program('msmtp'), "$sbin/sendmail" or die "symlink: $!";
    my $body   = "gr\xc3\xb6\xc3\x9fer\n.\n" . 'x' x 1200 . "\n";
    my @report = ("--subject=caf\xc3\xa9\nBcc: other", "--body=$body");
    my %mail   = (
        'by sendmail'    => mail_with($sbin,  [],                           @report),
        'in the service' => mail_with($empty, [qw(setpriv --no-new-privs)], @report),
        'by a relay'     => mail_with($empty, [],                           '--smtp=' . BRIDGE . ':25', @report),
    );
    for my $way (sort keys %mail) {
        my ($head, $text) = split /\n\n/, $mail{$way}, 2;
        like $mail{$way},                  qr/\A(?:[\t -~]{0,998}\n)+\z/,      "$way: 7 bits, in short lines";
        like decode('MIME-Header', $head), qr/^Subject: caf\xe9 Bcc: other$/m, 'the subject';
        is decode_qp($text // ''), $body, 'the body';
    }
    my @alert = ('--cluster=app', '--event=lag', '--severity=warning', '--message=db2 is behind');
    like mail_with($sbin, ["REGENT_ALERT_STATE=$_->[0]"], @alert),
        qr/^Subject: app: lag \($_->[1]\)\n.*^db2 is behind$/ms, "an alert that is $_->[0]"
        for [firing => 'warning'], [resolved => 'resolved'];
};

# Hostgroups that ProxySQL neither monitors nor uses, so their servers need not exist.
subtest 'the proxysql hook' => sub {
    my $call = sub ($hostgroups, $command, $from, $to, @more) {
        my @hosts =
            map { ("--$_->[0]_master_host=db$_->[1]", "--$_->[0]_master_ip=192.0.2.10$_->[1]") } [orig => $from],
            [new => $to];
        my @ports = map { "--${_}_master_port=3306" } qw(orig new);
        run_or_die("$samples/hooks/proxysql", "$directory/admin.cnf", @$hostgroups, "--command=$command", @hosts,
            @ports, @more);
        my @rows = $proxy->admin('SELECT * FROM runtime_mysql_servers WHERE hostgroup_id >= 30 ORDER BY 1, 2');
        return join ', ', map { "@$_{qw(hostgroup_id hostname status use_ssl)}" } @rows;
    };
    $proxy->admin(
        q{INSERT INTO mysql_servers (hostgroup_id, hostname, use_ssl) VALUES (30, 'db1', 1), (40, '192.0.2.102', 0)},
        'LOAD MYSQL SERVERS TO RUNTIME',
        'DELETE FROM mysql_servers WHERE hostgroup_id = 40'
    );
    is $call->([30, 40], stop => 1, 2), '30 db1 OFFLINE_SOFT 1, 40 192.0.2.102 ONLINE 0',
        'starts from the runtime table';
    is $call->([30, 40], start => 2, 1), '30 db1 ONLINE 1, 40 192.0.2.102 ONLINE 0', 'a switch is rolled back';
    is $call->([30, 40], start => 1, 2, '--orig_master_is_new_slave'),
        '30 192.0.2.102 ONLINE 0, 40 192.0.2.102 ONLINE 0, 40 db1 ONLINE 1', 'a server is known by its address too';
    like $call->([30], start => 2, 3), qr/\A30 db3 ONLINE 0, 40/, 'a server that ProxySQL did not know';
    like $call->([50], start => 1, 4), qr/, 50 db4 ONLINE 0\z/,   'an empty hostgroup';
};

is agent('monitor'), 7, 'Pacemaker: not running';
is agent('start'),   0, 'started';
is agent('monitor'), 0, 'running';
END { local $? = $?; agent('stop') if $box && $box->{databases} }
$box->await_memory;

keepalived_chooses($first);

my $client = $proxy->client;
$client->do($_) for 'BEGIN', 'DO 1';    # one that had written would hold the switch up, once it is a second old
my $switch = $box->start_regent('switch', '--yes');
wait_until 'the writer is withdrawn', sub { proxy_layout('runtime_mysql_servers')->[0] !~ /10 server1 ONLINE/ };
ok eval { $client->do('INSERT INTO app.writes VALUES (1, NULL)') && $client->do('COMMIT') },
    'ProxySQL lets a transaction finish';
is $switch->exit_code, 0,         'a switch';
is holders(HOOK_VIP),  "$second", 'the vip hook gives the new primary the address';
keepalived_chooses($second);
is_deeply proxy_layout, ['10 server2 ONLINE 77', map { "20 server$_ ONLINE 77" } 1 .. 3],
    'ProxySQL has the new writer with its settings, and the old one as a reader';

$second->crash;
is $box->await_operation('failover')->{outcome}, 'done',   'a failover';
is holders(HOOK_VIP),                            "$first", 'moves the address';
keepalived_chooses($first);
is_deeply proxy_layout,
    ['10 server1 ONLINE 77', '20 server1 ONLINE 77', '20 server2 OFFLINE_SOFT 77', '20 server3 ONLINE 77'],
    q{ProxySQL has the new writer, and the dead one is out of its monitor's reach};
ok eval { $proxy->client->do('INSERT INTO app.writes VALUES (2, NULL)') }, 'clients write through it';
my @calls = map { "@$_" } $box->hook_calls;
ok scalar(grep { /\Aipmitool .*-H bmc .*power off/ } @calls), 'the host is powered off';
ok wait_until('the mail is sent', sub { $mailbox->slurp =~ /^To: dba\S+\nSubject: app: failover.*Verdict/ms }),
    'the report is mailed';

$directory->child('logrotate')->spew($samples->child('logrotate')->slurp =~ s{/var/log/regent}{$directory}r);
run_or_die(program('logrotate'), '--force', '--state', "$directory/rotated", "$directory/logrotate");
is agent('stop'), 0, 'stopped';
ok -s "$directory/app.log.1.gz" && $directory->child('app.log')->slurp =~ /stopped/, 'the log goes on after a rotation';

my ($job) = $samples->child('cron')->slurp =~ /^(?:\S+ ){5}root (.*)/m;
$directory->child('client.cnf')->spew("[client]\nuser=root\nsocket=${\ $third->socket}\n");
is $box->command(
    '/bin/sh', '-c',
    ($job =~ s{/root/\.my\.cnf}{$directory/client.cnf --force}r),
    { env => { PATH => checkout . "/bin:$ENV{PATH}" } }
)->exit_code, 0, 'the cron job runs';
is_intact($box, primaries => [$first], replicas => [$third]);

done_testing;
