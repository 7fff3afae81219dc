#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Config;
use Regent::Server::Dialect;

my $directory = tempdir;
my $servers   = "[server1]\nhostname=127.0.0.1\n[server2]\nhostname=127.0.0.2\n";

sub load ($text, %options) {
    $directory->child('app.cnf')->spew_raw($text);
    return Regent::Config->load("$directory/app.cnf", global => '/dev/null', %options);
}

sub settings ($text) {
    return [map { my %server = %$_; delete @server{qw(where places)}; \%server } load($text)->servers->@*];
}

sub value ($line) { return load("[server default]\n$line\n$servers")->get($line =~ s/\s*=.*//sr) }

sub is_rejected ($text, $message) {
    return like eval { load($text); 'accepted' } // "$@", $message, "rejected: $message";
}

subtest 'files as people save them' => sub {
    my $clean = "[server default]\nuser=admin\nping_interval=3\nmanager_workdir=/var/lib/a b\n$servers";
    my %saved = (
        'quoted values'      => $clean =~ s/=(.*)/="$1"/gr,
        'single quotes'      => $clean =~ s/=(.*)/='$1'/gr,
        'spaces'             => $clean =~ s/(.*)=(.*)/  $1 = $2 \t/gr,
        'CRLF'               => $clean =~ s/\n/\r\n/gr,
        'a byte-order mark'  => "\xef\xbb\xbf$clean",
        'non-ASCII comments' => "# \xe4\xb8\xbb\xe5\xba\x93\n; caf\xe9\n$clean",
        'no last newline'    => $clean =~ s/\n\z//r,
        'an empty hook'      => $clean =~ s/\n/\nshutdown_script=""\n/r,
        map { ("$_ comments" => $clean =~ s/\n/   $_ a note\n/gr) } '#', '//', ';',
    );
    my $defined = sub ($rows) { [
        map {
            my $row = $_;
            +{ map { $_ => $row->{$_} } grep { defined $row->{$_} } keys %$row }
        } @$rows
    ] };
    is_deeply $defined->(settings($saved{$_})), $defined->(settings($clean)), $_ for sort keys %saved;
};

subtest 'passwords are exact' => sub {
    is value("password=$_"), $_, $_
        for 'a#b', '#ab', 'a=b=', 'ab"', q{'ab}, 'a\b\\', 'a b', 'a # note', 'a;b', '0', "p\xc3\xa0";
    is value('password=" a ; b "'), ' a ; b ', 'quotes keep spaces and semicolons';

    srand 39;
    my @characters = ((map { chr } 32 .. 126), "\xc3\xa9");
    my @passwords  = map {
        join '',
            map { $characters[rand @characters] }
            0 .. rand 12
    } 1 .. 200;
    is_deeply [map { value(qq{password="$_"}) } @passwords], \@passwords, 'any quoted password comes back unchanged';

    $directory->child('secret')->spew_raw("s3 #cret\r\n");
    is load("[server default]\npassword_file=$directory/secret\n$servers")->get('password'), 's3 #cret', 'from a file';
};

subtest 'values' => sub {
    is value('ping_interval=0.5#half'),      0.5,           'a fraction';
    is value('failover_cooldown=2h'),        7200,          'a unit';
    is value('ping_type="insert"'),          'INSERT',      'a word';
    is value(qq{$_="a"b"}),                  'a"b',         "a quoted $_ with a quote inside" for qw(user repl_user);
    is value(q{user='o'b' # note}),          q{o'b},        'also before a comment';
    is value(q{user="a"b" ; note}),          'a"b',         'of either kind';
    is value(q{user="a # b" # "c"}),         'a # b',       'which may have quotes of its own';
    is value(q{user="a ; b" ; "c"}),         'a ; b',       'as the value may have a semicolon';
    is value(q{password="a ; b" ; note}),    'a ; b',       'and so may a password';
    is value(q{ssh_user='o'b'}),             q{o'b},        'any text is read like a user';
    is value('report_script="x --a "b c""'), 'x --a "b c"', 'a quoted command with a quoted argument';
    is value(q{report_script=x --a 'b # c' # d}), q{x --a 'b # c'},     'a command keeps its own quotes';
    is value('report_script="a" --x "b"'),        '"a" --x "b"',        'also at both ends';
    is value('report_script=curl https://x/y#z'), 'curl https://x/y#z', 'and a URL';
};

subtest 'precedence and order' => sub {
    $directory->child('global.cnf')
        ->spew("[server default]\nuser=global\nport=1\nssh_user=global\nreport_script=x\nssh_port=1\n");
    my $config = load(<<"CNF", global => "$directory/global.cnf");
[server default]
user=app
port=2
report_script=
init_conf_load_script=echo port=3; echo password=a=b
[server10]
hostname=127.0.0.1
[server2]
hostname=127.0.0.1
port=4
CNF
    is_deeply [map { $_->{id} } $config->servers->@*], ['127.0.0.1:4', '127.0.0.1:3'],
        'sections sort by number; own beats script beats default';
    is_deeply [map { $config->get($_) } qw(user ssh_user password report_script)], ['app', 'global', 'a=b', undef],
        'the file beats the global one';
    is $config->find_server('server10')->{port}, 3, 'a server by section';
    like eval { $config->find_server('127.0.0.1') } // "$@", qr/names several servers/, 'an ambiguous host';
};

subtest 'mistakes name the file, the line and the fix' => sub {
    is_rejected "$servers\[server2]\nhostname=127.0.0.3\n",
        qr/app\.cnf line 5: \[server2\] is already defined at .* line 3/;
    is_rejected "${servers}hostname=127.0.0.3\n",           qr/line 5: .*already has a hostname.*new section/;
    is_rejected "[server_default]\nuser=x\n$servers",       qr/line 1: .*Did you mean \[server default\]/;
    is_rejected "user=x\n$servers",                         qr/line 1: user stands above the first section/;
    is_rejected "${servers}canditate_master=1\n",           qr/line 5: .*Did you mean candidate_master/;
    is_rejected "${servers}port=33o6\n",                    qr/line 5: port must be a port/;
    is_rejected "$servers\[server3]\nport=1\n",             qr/line 5: \[server3\] has no hostname/;
    is_rejected "$servers\[server3]\nhostname=127.0.0.1\n", qr/line 5: .*address and port of \[server1\]/;
    is_rejected "$servers\[server3]\nhostname=db:3306\n",   qr/line 6: hostname must be .*without a port/;
    is_rejected "${servers}password hunter2\n",             qr/line 5: expected name=value(?!.*hunter2)/;
    is_rejected "[server default]\nself_fence=1\n$servers", qr/self_fence needs three servers/;
    is_rejected $servers =~ s/(.)/$1\0/gsr,                 qr/save it as UTF-8/;
    is_rejected '#' x 2_000_000,                            qr/larger than 1 MB/;
    like load("${servers}port=1\nport=2\n")->warnings->[0], qr/line 6: port repeats/, 'a repeated key is a warning';
};

subtest 'extreme files give a result or a refusal' => sub {

    # With no handler, the alarm ends even a pattern match that would take hours.
    alarm 120;
    my $gap   = ' ' x 8000;
    my $lines = sub ($line) { "[server default]\n" . "$line\n" x 120 . $servers };
    my $many  = sub ($count) {
        join '', map { "[server$_]\nhostname=127.0.0.1\nport=$_\n" } 1 .. $count;
    };
    is scalar load($many->(100))->servers->@*, 100, 'a hundred servers';
    is_rejected $many->(300), qr/line 301: .*at most 100 servers/;
    my @warnings = load("${servers}" . "port=1\nport=2\n" x 5000)->warnings->@*;
    is scalar @warnings, 21, 'warnings are not repeated without end';
    like $warnings[-1], qr/9979 more/, 'but counted';

    is load($lines->("site=a$gap"))->get('site'),                    'a', 'spaces at the end of a line';
    is load($lines->('site=a' . ' ' x 200 . '; note'))->get('site'), 'a', 'and a comment that is far to the right';
    is_rejected $lines->($_), qr/line 2: .*more than 200 spaces/ for "site=a${gap}b", "[${gap}x";
    is_rejected join('', map { "[server$_]\n" } 1 .. 70_000), qr/line 101: .*at most 100 servers/;
    is_rejected "${servers}password_file=/dev/zero\n",        qr/line 5: .*more than 64 kB/;
    like eval { Regent::Config->load('/dev/zero') } // "$@", qr/larger than 1 MB/, 'a file without an end';
    alarm 0;
};

subtest 'versions as servers report them' => sub {
    my %expected = (
        '8.0.36-0ubuntu0.22.04.1'       => 'mysql 80036',
        '5.7.22-ndb-7.6.6-log'          => 'mysql 50722',
        '8.0.35-27'                     => 'mysql 80035',
        '10.11.6-MariaDB-0+deb12u1-log' => 'mariadb 101106',
        '5.5.5-11.4.2-MariaDB-ubu2404'  => 'mariadb 110402',
    );
    is join(' ', map { $_->flavor, $_->release } Regent::Server::Dialect->for_version($_)), $expected{$_}, $_
        for sort keys %expected;
};

like load("[server1]\nhostname=127.0.0.1\n[server2]\nhostname=127.0.0.2\nalert_script=page-me\n")->warnings->[0],
    qr/line 5: alert_script has no effect on \[server2\]/, 'a setting of the cluster that was appended to the file';

ok(Regent::Config->load($_, global => '/dev/null'), "$_ loads") for 'samples/minimal.cnf';
ok(load(path('samples/production.cnf')->slurp_raw =~ s{/etc/regent/\w+\.password}{/dev/null}gr),
    'samples/production.cnf loads');

my $manual = path('docs/configuration.md')->slurp_raw;
is_deeply [
    grep { $manual !~ /`\Q$_\E`/ }
    sort map { s/_file\z//r } grep { $_ ne 'master_pid_file' } Regent::Config::Parameters::parameter_names()
    ],
    [],
    'every parameter is documented';

done_testing;
